# Replace the image, the app's name and the secret with your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: potatoq-worker
spec:
  replicas: 3
  selector:
    matchLabels: {app: potatoq-worker}
  template:
    metadata:
      labels: {app: potatoq-worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9808"}
    spec:
      # Longer than --shutdown-timeout, after which a worker hands its running tasks back.
      terminationGracePeriodSeconds: 35
      containers:
        - name: worker
          image: your-app:1.0
          # No shell around it, so that SIGTERM reaches it.
          command: [potatoq, -A, proj, worker]
          args: [--http-port, "0.0.0.0:9808", --log-format, json, -l, INFO, --shutdown-timeout, "25"]
          env:
            - name: CELERY_BROKER_URL
              valueFrom:
                secretKeyRef: {name: potatoq, key: broker-url}
          ports:
            - {name: http, containerPort: 9808}
          # The port opens once the app is imported. This allows five minutes for that.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            # The CPU limit sets the number of slots, unless -c is given.
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
