"""The one table of who may call what. Whatever it does not list is refused."""

from dataclasses import dataclass

from lorafleet.errors import AccessDeniedError
from lorafleet.registry.access.callers import Caller
from lorafleet.tokens import Role


@dataclass(frozen=True, slots=True)
class Rule:
    roles: tuple[Role, ...]
    #: It shows or changes the fleet at large, so a token with a prefix may not call it.
    whole_fleet: bool = False


#: Needs no token.
PUBLIC = Rule(())
ANY_TOKEN = Rule(tuple(Role))
READ = Rule((Role.READER, Role.PUBLISHER, Role.ADMIN))
READ_ALL = Rule(READ.roles, whole_fleet=True)
PUBLISH = Rule((Role.PUBLISHER, Role.ADMIN))
SERVE = Rule((Role.AGENT,))
GRANT = Rule((Role.ADMIN,))
OPERATE = Rule((Role.ADMIN,), whole_fleet=True)


def _service(name: str, **methods: Rule) -> dict[str, Rule]:
    return {f"/{name}/{method}": rule for method, rule in methods.items()}


#: An RPC is known by its path, and an HTTP route by its method and pattern: "GET /metrics".
RULES: dict[str, Rule] = {
    **_service(
        "lorafleet.v1.AdapterRegistry",
        GetAdapter=READ,
        ListAdapters=READ,
        ListVersions=READ,
        ResolveAdapter=READ,
        ListWorkers=READ,
        ListInventory=READ,
        ExplainAdapter=READ,
        GetLicensing=READ,
        ListEvents=READ,
        WatchEvents=READ,
        GetDrain=READ_ALL,
        RegisterAdapter=PUBLISH,
        PushAdapter=PUBLISH,
        UpdateAdapter=PUBLISH,
        DeleteAdapter=PUBLISH,
        UpdateVersion=PUBLISH,
        SetAlias=PUBLISH,
        RollOutAlias=PUBLISH,
        RollbackAlias=PUBLISH,
        RevokeVersion=PUBLISH,
        PinAdapter=PUBLISH,
        UnpinAdapter=PUBLISH,
        PrefetchAdapter=PUBLISH,
        EvictAdapter=PUBLISH,
        CollectGarbage=OPERATE,
        DrainWorker=OPERATE,
        UndrainWorker=OPERATE,
        ForgetWorker=OPERATE,
        SetLicensePolicy=OPERATE,
        SetBaseLicense=OPERATE,
    ),
    **_service("lorafleet.v1.Tokens", CreateToken=GRANT, ListTokens=GRANT, RevokeToken=GRANT),
    **_service("lorafleet.v1.AgentStream", Subscribe=SERVE, GetManifest=SERVE),
    **_service("lorafleet.v1.Routing", WatchRoutes=READ),
    **_service("grpc.reflection.v1alpha.ServerReflection", ServerReflectionInfo=ANY_TOKEN),
    **_service("grpc.health.v1.Health", Check=PUBLIC, List=PUBLIC, Watch=PUBLIC),
    "GET /": READ,
    "GET /adapters": READ,
    "GET /adapters/{name:.+}": READ,
    "GET /workers": READ,
    "GET /workers/{name:.+}": READ,
    "GET /map": READ,
    "GET /metrics": READ_ALL,
    "GET /livez": PUBLIC,
    "GET /readyz": PUBLIC,
    "GET /static/{name}": PUBLIC,
    "POST /sign-in": PUBLIC,
    "POST /sign-out": PUBLIC,
}


def is_public(route: str) -> bool:
    return RULES.get(route) is PUBLIC


def authorize(caller: Caller, route: str) -> None:
    rule = RULES.get(route)
    if rule is None:
        raise AccessDeniedError(f"nobody may call {route}, since it has no access rule")
    if caller.is_local or rule is PUBLIC:
        return
    if caller.role not in rule.roles:
        raise AccessDeniedError(
            f"the token {caller.name} has the role {caller.role}, "
            f"and {_short(route)} needs {' or '.join(rule.roles)}"
        )
    if rule.whole_fleet and caller.prefix:
        raise AccessDeniedError(
            f"{_short(route)} concerns the whole fleet, and the token {caller.name} is limited to "
            f"{caller.prefix}; use one without a prefix"
        )


def _short(route: str) -> str:
    return route.rpartition("/")[2] if route.startswith("/") else route
