apiVersion: 1
providers:
  - name: spanguard
    folder: spanguard
    type: file
    options:
      path: /etc/spanguard/dashboards
