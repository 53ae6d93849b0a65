# wakegate with its own PostgreSQL and Prometheus. In this folder:
#   for name in ADMIN_PASSWORD OWNER_PASSWORD DAEMON_PASSWORD API_TOKEN; do echo "$name=$(openssl rand -hex 24)"; done > .env
#   docker compose up --detach
name: wakegate

x-wakegate: &wakegate
  build:
    context: ../..
    dockerfile: deploy/docker/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["./wakegate.toml:/etc/wakegate/wakegate.toml:ro"]

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: ${ADMIN_PASSWORD:?see the top of compose.yaml}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ../postgres/grants.sql:/docker-entrypoint-initdb.d/1-grants.sql:ro
    configs:
      - source: passwords
        target: /docker-entrypoint-initdb.d/2-passwords.sql
    healthcheck:
      # Over TCP, which opens only once the scripts above have run.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30

  migrate:
    <<: *wakegate
    command: [migrate]
    environment:
      WAKEGATE_CONFIG: /etc/wakegate/wakegate.toml
      WAKEGATE_DATABASE_URL: postgresql://wakegate_owner:${OWNER_PASSWORD:?see the top of compose.yaml}@postgres/app
    depends_on:
      postgres: { condition: service_healthy }

  wakegate:
    <<: *wakegate
    restart: unless-stopped
    stop_grace_period: 45s
    environment:
      WAKEGATE_CONFIG: /etc/wakegate/wakegate.toml
      WAKEGATE_DATABASE_URL: postgresql://wakegate:${DAEMON_PASSWORD:?see the top of compose.yaml}@postgres/app
      WAKEGATE_API_TOKEN: ${API_TOKEN:?see the top of compose.yaml}
    ports: ["127.0.0.1:9464:9464"]
    depends_on:
      migrate: { condition: service_completed_successfully }

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - prometheus:/prometheus
      - ../prometheus:/etc/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]

configs:
  passwords:
    content: |
      ALTER ROLE wakegate_owner PASSWORD '${OWNER_PASSWORD}';
      ALTER ROLE wakegate PASSWORD '${DAEMON_PASSWORD}';

volumes:
  postgres:
  prometheus:
