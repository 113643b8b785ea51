# The whole service on one Strix Halo. Write .env with ./configure first: see docs/guides/install.md.
#
# Every service shares the host's network and listens on loopback only. So no published port can slip past
# the host's firewall, and the worker sees that Redis is on its machine and leaves it room in the memory plan.
name: haloq

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-haloq: &haloq
  <<: *service
  build: {context: .., dockerfile: deploy/Dockerfile}
  user: ${OWNER:?run ./configure}
  init: true
  stop_grace_period: 30s
  depends_on:
    redis: {condition: service_healthy}

x-redis-url: &redis-url ${HALOQ_REDIS:?run ./configure}

services:
  redis:
    <<: *service
    image: redis:8.2
    user: redis
    command: [redis-server, /etc/haloq/redis.conf, --dir, /data, --requirepass, "${REDIS_PASSWORD:?run ./configure}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes:
      - ./redis.conf:/etc/haloq/redis.conf:ro
      - redis:/data
    stop_grace_period: 60s
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 5s
      start_period: 2m

  worker:
    <<: *haloq
    command: [haloq, worker, --metrics-port, "9464"]
    environment:
      HALOQ_REDIS: *redis-url
      HALOQ_MODEL: ${HALOQ_MODEL:?run ./configure}
      HALOQ_BACKEND: hip
    env_file:
      - {path: worker.env, required: false}  # any other HALOQ_* settings
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GROUP:-render}", "${VIDEO_GROUP:-video}"]
    ulimits: {memlock: -1}
    volumes:
      # Folders keep their paths, so that a setting or a schedule means the same inside and outside.
      - type: bind
        source: ${MODEL_FOLDER:?run ./configure}
        target: ${MODEL_FOLDER}
        read_only: true
      - worker:/var/lib/haloq
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9464/health"]
      start_period: 10m

  server:
    <<: *haloq
    command: [haloq, serve, --port, "8000"]
    environment:
      HALOQ_REDIS: *redis-url
      HALOQ_API_KEY: ${HALOQ_API_KEY:?run ./configure}
      HALOQ_HOST: ${HALOQ_HOST:-127.0.0.1}
    volumes:
      - server:/var/lib/haloq  # the files that are dropped on the page
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/ready"]
      start_period: 1m

  scheduler:
    <<: *haloq
    command: [haloq, scheduler]
    environment:
      HALOQ_REDIS: *redis-url
    volumes:
      - type: bind
        source: ${WORK_FOLDER:?run ./configure}
        target: ${WORK_FOLDER}
      - scheduler:/var/lib/haloq

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    user: nobody
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --storage.tsdb.retention.size=2GB
      - --web.listen-address=127.0.0.1:9090
    secrets:
      - {source: api-key, target: /etc/prometheus/haloq-api-key}
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/prometheus/alerts.yml:/etc/prometheus/haloq-alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    user: "472"
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./configure}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/haloq/haloq.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/haloq.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/haloq.yml:ro
      - ../monitoring/grafana:/etc/grafana/haloq:ro
      - grafana:/var/lib/grafana

secrets:
  api-key: {environment: HALOQ_API_KEY}

volumes: {redis: {}, worker: {}, server: {}, scheduler: {}, prometheus: {}, grafana: {}}
