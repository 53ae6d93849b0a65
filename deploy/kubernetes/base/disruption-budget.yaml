apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: wakegate
spec:
  maxUnavailable: 1
  # During a database outage no replica is ready, which must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: wakegate }
