# cpmon, Prometheus, Alertmanager and Grafana, published on loopback only. See README.md.
name: cpmon

services:
  cpmon:
    build: &cpmon
      context: ../..
      dockerfile: examples/compose/Dockerfile
    command: serve --config /etc/cpmon.toml --state /state --host 0.0.0.0 --token-file /run/secrets/token
    ports: ["127.0.0.1:8750:8750"]
    volumes:
      - ./cpmon.toml:/etc/cpmon.toml:ro
      - state:/state
    secrets: [token]
    stop_grace_period: 1m
    restart: unless-stopped

  # Writes the rules and the dashboard of the version that runs.
  export:
    build: *cpmon
    entrypoint: [sh, -c]
    command:
      - cpmon export rules > /exported/rules.yml && cpmon export grafana > /exported/dashboard.json
    volumes: ["exported:/exported"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - exported:/exported:ro
      - prometheus:/prometheus
    secrets: [token]
    depends_on: &exported
      export: { condition: service_completed_successfully }
    restart: unless-stopped

  alertmanager:
    image: prom/alertmanager:v0.28.1
    command: --config.file=/etc/alertmanager.yml --storage.path=/alertmanager --data.retention=8760h --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager.yml:/etc/alertmanager.yml:ro
      - alertmanager:/alertmanager
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/token
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/cpmon.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/cpmon.yml:ro
      - exported:/exported:ro
    secrets: [token]
    depends_on: *exported
    restart: unless-stopped

secrets:
  token: { environment: CPMON_TOKEN }

volumes:
  state:
  exported:
  prometheus:
  alertmanager:
