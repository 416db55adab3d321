apiVersion: 1
providers:
  - name: judgeloop
    type: file
    options: {path: /etc/grafana/dashboard.json}
