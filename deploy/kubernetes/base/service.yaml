apiVersion: v1
kind: Service
metadata:
  name: wakegate
spec:
  ports:
    - { name: http, port: 9464, targetPort: http }
