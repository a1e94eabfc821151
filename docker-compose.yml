# docker compose up                       the service, Prometheus and Grafana
# docker compose --profile demo up        and generated streams to watch
# docker compose up --scale workers=3     more trainers
#
# The first start generates the secrets:
#   docker compose exec gateway cat /secrets/api/token          the API and the dashboard, port 8000
#   docker compose exec grafana cat /secrets/grafana/password   Grafana's admin, port 3000

name: bptt

x-bptt: &bptt
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-check: &check
  interval: 5s
  timeout: 5s
  retries: 5
  start_period: 2m

x-secrets-exist: &secrets-exist
  secrets: {condition: service_completed_successfully}

services:
  # Each secret has a volume of its own, and a service mounts only those that it needs.
  secrets:
    <<: *bptt
    restart: "no"
    network_mode: none
    command: [python, /opt/bptt/make_secrets.py, /secrets, "redis:6379"]
    volumes:
      - ./deploy/make_secrets.py:/opt/bptt/make_secrets.py:ro
      - api-secret:/secrets/api
      - read-secret:/secrets/read
      - redis-secret:/secrets/redis
      - ray-secret:/secrets/ray
      - grafana-secret:/secrets/grafana

  redis:
    image: redis:7.4.6-alpine
    restart: unless-stopped
    depends_on: *secrets-exist
    user: redis
    command: >-
      sh /opt/bptt/start_redis.sh /data /secrets/redis/password.conf --port 6379 --save ""
      --appendonly yes --appendfsync always --aof-use-rdb-preamble no --auto-aof-rewrite-min-size 512mb
      --maxmemory ${REDIS_MAXMEMORY:-2gb} --maxmemory-policy noeviction
    volumes:
      - ./deploy/start_redis.sh:/opt/bptt/start_redis.sh:ro
      - redis-data:/data
      - redis-secret:/secrets/redis:ro
    healthcheck:
      <<: *check
      test: REDISCLI_AUTH=$$(cat /secrets/redis/password) redis-cli -p 6379 ping | grep -q PONG

  # Not `ray start`, which probes cloud metadata addresses and posts a usage report.
  ray-head:
    <<: *bptt
    depends_on: *secrets-exist
    command: [bptt, ray-head, --host=ray-head, --port=6380]
    shm_size: 256mb
    environment:
      RAY_AUTH_TOKEN_PATH: /secrets/ray/token
    volumes:
      - ray-secret:/secrets/ray:ro
    healthcheck:
      <<: *check
      test: [CMD, bash, -c, ": < /dev/tcp/ray-head/6380"]

  workers:
    <<: *bptt
    depends_on:
      redis: {condition: service_healthy}
      ray-head: {condition: service_healthy}
    command: [bptt, workers, "--ray-address=ray-head:6380", --workers=1]
    shm_size: 256mb
    environment:
      BPTT_REDIS_URL_FILE: /secrets/redis/url
      RAY_AUTH_TOKEN_PATH: /secrets/ray/token
    volumes:
      - ray-secret:/secrets/ray:ro
      - redis-secret:/secrets/redis:ro
    healthcheck:
      <<: *check
      test: grep -qs '^ray::Trainer' /proc/[0-9]*/cmdline

  gateway:
    <<: *bptt
    depends_on:
      redis: {condition: service_healthy}
    command: [bptt, gateway, --host=0.0.0.0, --port=8000]
    ports: ["127.0.0.1:8000:8000"]
    environment:
      BPTT_ALLOWED_HOSTS: gateway
      BPTT_API_TOKEN_FILE: /secrets/api/token
      BPTT_READ_TOKEN_FILE: /secrets/read/token
      BPTT_REDIS_URL_FILE: /secrets/redis/url
    volumes:
      - api-secret:/secrets/api:ro
      - read-secret:/secrets/read:ro
      - redis-secret:/secrets/redis:ro
    healthcheck:
      <<: *check
      test: [CMD, python, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    depends_on: *secrets-exist
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
      - --web.cors.origin=none  # By default any web page may read it.
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus
      - read-secret:/secrets/read:ro
    healthcheck:
      <<: *check
      test: [CMD, wget, -Y, "off", -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    depends_on:
      prometheus: {condition: service_healthy}
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/training.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-data:/var/lib/grafana
      - grafana-secret:/secrets/grafana:ro
    healthcheck:
      <<: *check
      test: [CMD, wget, -Y, "off", -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

  demo:
    <<: *bptt
    profiles: [demo]
    depends_on:
      gateway: {condition: service_healthy}
    command: [bptt, demo, "--url=http://gateway:8000"]
    environment:
      BPTT_API_TOKEN_FILE: /secrets/api/token
    volumes:
      - api-secret:/secrets/api:ro

volumes:
  redis-data:
  prometheus-data:
  grafana-data:
  api-secret:
  read-secret:
  redis-secret:
  ray-secret:
  grafana-secret:
