global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [/exported/rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: cpmon
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["cpmon:8750"]
