apiVersion: apps/v1
kind: Deployment
metadata:
  name: wakegate
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    spec:
      automountServiceAccountToken: false
      # The Service would otherwise add WAKEGATE_PORT and the like to the settings' environment.
      enableServiceLinks: false
      # Longer than drain_seconds.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: wakegate }
      initContainers:
        # Replicas may migrate at the same time: one does the work and the others wait for it.
        - name: migrate
          image: wakegate
          args: [migrate]
          env: &env
            - { name: WAKEGATE_CONFIG, value: /etc/wakegate/wakegate.toml }
            - { name: WAKEGATE_SECRETS_DIR, value: /run/secrets/wakegate }
          # The environment wins over the secrets directory, so this connects as the tables' owner.
          envFrom:
            - secretRef: { name: wakegate-owner }
          volumeMounts:
            - { name: settings, mountPath: /etc/wakegate, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/wakegate, readOnly: true }
          resources: &resources
            requests: { cpu: 100m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
      containers:
        - name: wakegate
          image: wakegate
          args: [run]
          env: *env
          ports:
            - { name: http, containerPort: 9464 }
          volumeMounts:
            - { name: settings, mountPath: /etc/wakegate, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/wakegate, readOnly: true }
            - { name: tmp, mountPath: /tmp }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          # Fails for a stalled loop, but not for a database outage, which no restart would mend.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 15
            timeoutSeconds: 5
            failureThreshold: 4
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources: *resources
          securityContext: *confined
      volumes:
        - name: settings
          configMap: { name: wakegate }
        - name: secrets
          secret: { secretName: wakegate, defaultMode: 288 } # 0440
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
