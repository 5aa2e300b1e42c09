version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Services are named for what they are, as Google's APIs are: AdapterRegistry.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
