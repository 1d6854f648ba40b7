# One gateway with its store in PostgreSQL. See docs/deployment.md.
services:
  partywall:
    build: .
    ports: ["127.0.0.1:8000:8000"]
    environment:
      PARTYWALL_CONFIG: /etc/partywall.toml
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    configs:
      - { source: partywall, target: /etc/partywall.toml }
    volumes: ["partywall:/var/lib/partywall"]
    depends_on:
      postgres: { condition: service_healthy }
    stop_grace_period: 40s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: partywall
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, partywall]
      interval: 2s
      retries: 30
    restart: unless-stopped

configs:
  partywall:
    content: |
      database = "postgresql://partywall@postgres/partywall"

      [models."HuggingFaceTB/SmolLM2-360M-Instruct"]

volumes:
  partywall:
  postgres:
