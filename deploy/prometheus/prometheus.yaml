# For docker-compose.yml. Elsewhere, copy the job and add rules.yaml to your own rule files.
global:
  scrape_interval: 15s
  evaluation_interval: 30s
rule_files: [rules.yaml]
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
scrape_configs:
  # SpanguardDown looks for this job name.
  - job_name: spanguard
    honor_labels: true
    static_configs:
      - targets: ["spanguard:9464"]
