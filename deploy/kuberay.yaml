# A Ray cluster, a job that runs a worker on it, and the web process. See docs/deploying.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: desk
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    envFrom: &secrets
      - secretRef:
          name: desk
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        # A Service named greenroom would otherwise set GREENROOM_PORT.
        enableServiceLinks: false
        containers:
          - name: ray
            image: greenroom-app:v1
            envFrom: *secrets
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: cpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: ray
              image: greenroom-app:v1
              envFrom: *secrets
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}
    # It stays empty until a tool with num_gpus= is called.
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          enableServiceLinks: false
          containers:
            - name: ray
              image: greenroom-app:v1
              envFrom: *secrets
              resources:
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: desk-worker-v1
spec:
  clusterSelector:
    ray.io/cluster: desk
  entrypoint: greenroom worker app.py:runner
  # Ray kills a job 3 s after asking it to stop, unless this says otherwise. It is longer than the drain.
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "330"
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: greenroom-app:v1
          envFrom:
            - secretRef:
                name: desk
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: desk-web
spec:
  replicas: 2
  selector:
    matchLabels: {app: desk-web}
  template:
    metadata:
      labels: {app: desk-web}
    spec:
      enableServiceLinks: false
      containers:
        - name: web
          image: greenroom-app:v1
          command: [greenroom, serve, "app.py:runner", --no-worker]
          env:
            - name: GREENROOM_STORE
              valueFrom:
                secretKeyRef: {name: desk, key: GREENROOM_STORE}
            - name: GREENROOM_API_KEYS
              valueFrom:
                secretKeyRef: {name: desk-web, key: GREENROOM_API_KEYS}
          ports:
            - containerPort: 8700
          livenessProbe:
            httpGet: {path: /healthz, port: 8700}
            initialDelaySeconds: 30
          readinessProbe:
            httpGet: {path: /readyz, port: 8700}
            timeoutSeconds: 3
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: desk-web
spec:
  selector: {app: desk-web}
  ports:
    - port: 8700
