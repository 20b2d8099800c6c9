# Easel on KubeRay. It expects:
#   - an image named `easel`: any Python 3.11 image with Easel, gcc and wget installed
#   - a volume claim `easel-models` that holds the model's folder
#   - a secret `easel` with the key `api-keys`
#   - a Redis service `easel-redis`, since a head pod's files do not outlive it
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: easel
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    logging_config:
      log_level: WARNING
      enable_access_log: false
    applications:
      - name: easel
        route_prefix: /
        import_path: deployments.app:build
        args:
          model: /models/diffusiongemma-26B-A4B-it
          device: cuda
          min_replicas: 1
          max_replicas: 4
          store: redis://easel-redis:6379
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: easel
              env: &env
                - name: EASEL_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: easel, key: api-keys}
                - name: RAY_USAGE_STATS_ENABLED
                  value: "0"
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: 4, memory: 16Gi}
              volumeMounts: &mounts
                - {name: models, mountPath: /models, readOnly: true}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: easel-models}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 600
            containers:
              - name: worker
                image: easel
                env: *env
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
