apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: wakegate
  labels:
    app.kubernetes.io/name: wakegate
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: wakegate }
  endpoints:
    - { port: http, path: /metrics, interval: 15s }
