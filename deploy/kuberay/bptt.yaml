# The service on a KubeRay cluster that grows with the backlogs. docs/scaling.md says what to prepare.

apiVersion: v1
kind: ConfigMap
metadata:
  name: bptt
data:
  BPTT_ALLOWED_HOSTS: bptt
  BPTT_WORKERS: "1"
  BPTT_MAX_WORKERS: "16"
  BPTT_WORKER_CPUS: "2"
  BPTT_CACHE_BYTES: 2GiB
  RAY_AUTH_MODE: token
  RAY_worker_niceness: "0"
  # Even with reports off, `ray start` posts one that says so.
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_USAGE_STATS_REPORT_URL: http://127.0.0.1:1
---
# With this file in its home, Ray does not probe cloud metadata addresses.
apiVersion: v1
kind: ConfigMap
metadata:
  name: bptt-ray-home
data:
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: bptt-ray
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 120
    envFrom: &settings
      - configMapRef: {name: bptt}
    env:
      - &ray-token
        name: RAY_AUTH_TOKEN
        valueFrom: {secretKeyRef: {name: bptt, key: ray-token}}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
    template:
      spec:
        securityContext: &unprivileged
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: &image bptt:local
            envFrom: *settings
            env: [*ray-token]
            resources:
              requests: &head-size {cpu: "1", memory: 2Gi}
              limits: *head-size
            # KubeRay's own probes ask Ray's dashboard, which is not installed.
            readinessProbe: &head-is-up
              tcpSocket: {port: 6379}
            livenessProbe:
              <<: *head-is-up
              initialDelaySeconds: 60
            volumeMounts:
              - &ray-folder {name: ray, mountPath: /tmp/ray}
              - name: ray-home
                mountPath: /home/bptt/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
          # It asks Ray for the trainers, through the head's node.
          - name: pool
            image: *image
            command: [bptt, workers, --ray-address=auto]
            envFrom: *settings
            env:
              - *ray-token
              - {name: RAY_ADDRESS, value: "bptt-ray-head-svc:6379"}
              - name: BPTT_REDIS_URL
                valueFrom: {secretKeyRef: {name: bptt, key: redis-url}}
            resources:
              requests: {cpu: 100m, memory: 512Mi}
              limits: {memory: 512Mi}
            volumeMounts: [*ray-folder]
        volumes:
          - {name: ray, emptyDir: {}}
          - {name: ray-home, configMap: {name: bptt-ray-home}}
  workerGroupSpecs:
    - groupName: trainers
      minReplicas: 1
      maxReplicas: 16
      rayStartParams:
        node-manager-port: "6700"
        object-store-memory: "268435456"
      template:
        spec:
          securityContext: *unprivileged
          containers:
            - name: ray-worker
              image: *image
              envFrom: *settings
              env: [*ray-token]
              resources:
                requests: &one-trainer {cpu: "2", memory: 4Gi}
                limits: *one-trainer
              readinessProbe: &node-is-up
                tcpSocket: {port: 6700}
              livenessProbe:
                <<: *node-is-up
                initialDelaySeconds: 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bptt-gateway
spec:
  replicas: 2
  selector:
    matchLabels: &gateway {app.kubernetes.io/name: bptt, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: *gateway
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      containers:
        - name: gateway
          image: bptt:local
          command: [bptt, gateway, --host=0.0.0.0]
          envFrom:
            - configMapRef: {name: bptt}
          env:
            - name: BPTT_REDIS_URL
              valueFrom: {secretKeyRef: {name: bptt, key: redis-url}}
            - name: BPTT_API_TOKEN
              valueFrom: {secretKeyRef: {name: bptt, key: api-token}}
          ports:
            - {name: http, containerPort: 8000}
          # Not /readyz: events must be accepted while no trainer runs.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: bptt
spec:
  selector: {app.kubernetes.io/name: bptt, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Ray's traffic is not encrypted, and holds the Redis URL.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bptt-ray
spec:
  podSelector: &ray-pods
    matchLabels: {ray.io/cluster: bptt-ray}
  ingress:
    - from:
        - podSelector: *ray-pods
