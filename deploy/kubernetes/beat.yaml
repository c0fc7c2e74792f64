# Replace the image, the app's name and the secret with your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: potatoq-beat
spec:
  replicas: 2 # one leads, and the other takes over
  selector:
    matchLabels: {app: potatoq-beat}
  template:
    metadata:
      labels: {app: potatoq-beat}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9808"}
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: beat
          image: your-app:1.0
          # No shell around it, so that SIGTERM reaches it.
          command: [potatoq, -A, proj, beat]
          args: [--http-port, "0.0.0.0:9808", --log-format, json, -l, INFO]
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
            limits: {memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            allowPrivilegeEscalation: false
