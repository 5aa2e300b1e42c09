# A whole fleet on one machine, for development. Its passwords are no secret, so its ports are
# published on loopback only.
#
#   docker compose up --wait                  Postgres, S3, the registry and a CPU agent
#   docker compose --profile gpu up --wait    and an agent on the first NVIDIA GPU
#
# The registry is at 127.0.0.1:50051. Upload adapters to s3://adapters/ with
#   AWS_ENDPOINT_URL=http://127.0.0.1:8333 AWS_ACCESS_KEY_ID=lorafleet AWS_SECRET_ACCESS_KEY=lorafleet-dev

name: lorafleet

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: lorafleet
  AWS_SECRET_ACCESS_KEY: lorafleet-dev

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-agent: &agent
  build: { context: ., target: agent }
  command: [agent]
  init: true
  stop_grace_period: 30s
  restart: unless-stopped
  # The host tier lives in /dev/shm, where Docker allows 64 MiB unless told otherwise.
  shm_size: 5gb
  depends_on:
    registry: { condition: service_healthy }

x-agent-settings: &agent-settings
  <<: *s3-client
  LORAFLEET_REGISTRY: registry:50051
  LORAFLEET_DEVICE_MEMORY: 2GiB
  LORAFLEET_HOST_MEMORY: 4GiB

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: lorafleet
      POSTGRES_PASSWORD: lorafleet-dev
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # By TCP: while the image initialises its data, a server answers on the Unix socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=lorafleet]
      interval: 2s
      start_period: 60s

  s3:
    image: chrislusf/seaweedfs:4.46
    command: [mini, -dir=/data, -admin.ui=false, -webdav=false, -master.telemetry=false]
    restart: unless-stopped
    environment:
      <<: *s3-keys
      S3_BUCKET: adapters
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      start_period: 60s

  registry:
    build: { context: ., target: registry }
    command: [serve]
    init: true
    stop_grace_period: 30s
    restart: unless-stopped
    environment:
      <<: *s3-client
      LORAFLEET_DATABASE: postgresql://lorafleet:lorafleet-dev@postgres/lorafleet
      # Pushed files must go where the agents can read them.
      LORAFLEET_STORE: s3://adapters/store
    ports: ["127.0.0.1:50051:50051"]
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }

  agent:
    <<: *agent
    environment:
      <<: *agent-settings
      LORAFLEET_NAME: cpu-0
      LORAFLEET_DEVICE: cpu

  gpu-agent:
    <<: *agent
    profiles: [gpu]
    environment:
      <<: *agent-settings
      LORAFLEET_NAME: gpu-0
      LORAFLEET_DEVICE: cuda:0
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

volumes:
  postgres:
  s3:
