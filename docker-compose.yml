# docs/deploying.md explains the services, the profiles and the two secrets.
name: affectserve

x-guarded: &guarded
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
x-admin-secret: &admin-secret
  AFFECTSERVE_ADMIN_TOKEN: ${AFFECTSERVE_ADMIN_TOKEN:?set it to a secret, such as the output of openssl rand -hex 24}
x-triton-base: &triton-base
  BASE: nvcr.io/nvidia/tritonserver:26.08-py3
x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  target: affectserve
x-health: &health
  interval: 10s
  timeout: 8s
  retries: 3
  start_period: 120s
x-gpu: &gpu
  profiles: [gpu]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  export: &export
    <<: *guarded
    image: affectserve-tools:0.2.0
    pull_policy: build
    build: {<<: *build, args: {EXTRAS: all}}
    command: [export, --only-missing]
    volumes: ["models:/models", "downloads:/home/affectserve"]

  triton: &triton
    <<: *guarded
    image: affectserve-triton:0.2.0
    pull_policy: build
    build: {<<: *build, target: triton, args: {<<: *triton-base, EXTRAS: "server,cpu"}}
    command: [triton, --host=0.0.0.0, --allow-plaintext]
    environment: *admin-secret
    volumes: ["models:/models"]
    networks: [models]
    shm_size: 2gb  # each model's process trades tensors with Triton there
    depends_on: {export: {condition: service_completed_successfully}}
    healthcheck: {<<: *health, test: [CMD, affectserve, health, "--server=127.0.0.1:8001"]}
    restart: unless-stopped

  affectserve: &orchestrator
    <<: *guarded
    image: affectserve:0.2.0
    pull_policy: build
    build: *build
    command: [serve, --host=0.0.0.0, --metrics-port=9090, "--triton=triton:8001", --allow-plaintext]
    environment:
      <<: *admin-secret
      AFFECTSERVE_API_KEYS: ${AFFECTSERVE_API_KEY:?set it to another secret}
    volumes: ["models:/models"]
    networks: &both {models: {}, default: {aliases: [orchestrators]}}
    ports: ["127.0.0.1:50051:50051"]
    depends_on: {triton: {condition: service_healthy}}
    healthcheck: {<<: *health, test: [CMD, affectserve, health, "--server=127.0.0.1:50051"]}
    stop_grace_period: 30s  # more than --drain-s
    restart: unless-stopped

  export-gpu:
    <<: [*gpu, *export]
    image: affectserve-tools-gpu:0.2.0
    build: {<<: *build, args: {<<: *triton-base, EXTRAS: "train,gpu,loadtest"}}
    command: [export, --only-missing, --device=gpu]
    volumes: ["gpu-models:/models", "downloads:/home/affectserve"]

  triton-gpu:
    <<: [*gpu, *triton]
    image: affectserve-triton-gpu:0.2.0
    build: {<<: *build, target: triton, args: {<<: *triton-base, EXTRAS: "server,gpu"}}
    volumes: ["gpu-models:/models"]
    depends_on: {export-gpu: {condition: service_completed_successfully}}

  affectserve-gpu:
    <<: *orchestrator
    profiles: [gpu]
    command:
      [serve, --host=0.0.0.0, --metrics-port=9090, "--triton=triton-gpu:8001", --allow-plaintext,
       --max-running=256, --max-prefill-tokens=16384]
    volumes: ["gpu-models:/models"]
    ports: ["127.0.0.1:50052:50051"]
    depends_on: {triton-gpu: {condition: service_healthy}}

  triton-admin:
    <<: *guarded
    profiles: [admin]
    image: alpine/socat:1.8.0.0
    user: "65534:65534"
    command: ["TCP-LISTEN:8001,fork,reuseaddr", "TCP:triton:8001"]
    networks: [models, default]
    ports: ["127.0.0.1:8001:8001"]
    healthcheck: {<<: *health, test: [CMD, nc, -z, "127.0.0.1", "8001"]}
    depends_on: {triton: {condition: service_healthy}}

  locust:
    <<: *guarded
    profiles: [locust]
    image: affectserve-loadtest:0.2.0
    pull_policy: build
    build: {<<: *build, args: {EXTRAS: loadtest}}
    entrypoint: [locust]
    command: [--locustfile=/usr/src/affectserve/loadtest/locustfile.py, "--host=orchestrators:50051", --web-port=8089]
    environment:
      AFFECTSERVE_API_KEY: ${AFFECTSERVE_API_KEY:?set it to another secret}
      AFFECTSERVE_ALLOW_PLAINTEXT: "true"
    ports: ["127.0.0.1:8089:8089"]
    healthcheck: {<<: *health, test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8089))"]}

  prometheus:
    <<: *guarded
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    user: "65534:65534"
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck: {<<: *health, test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]}
    restart: unless-stopped

  grafana:
    <<: *guarded
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    user: "472:0"
    environment:  # anyone who reaches it may look, and there is no account that could change anything
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: {prometheus: {condition: service_healthy}}
    healthcheck: {<<: *health, test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]}
    restart: unless-stopped

networks:
  models: {internal: true}

volumes:
  models:
  gpu-models:
  downloads:
  metrics:
