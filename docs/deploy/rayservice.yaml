# Easel on KubeRay. It expects:
#   - an image named `easel`: any Python 3.11 image with Easel and wget installed
#   - a volume claim `easel-models` that holds the model's folder
#   - a secret `easel` whose entry `keys.yaml` maps names to API keys. Editing it rotates them
#   - a Redis service `easel-redis`, since a head pod's files do not outlive it
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: easel
spec:
  # This, RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S and terminationGracePeriodSeconds must each cover drain_timeout_s.
  rayClusterDeletionDelaySeconds: 630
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
          api_keys_file: /secrets/keys.yaml
          drain_timeout_s: 600
          store: redis://easel-redis:6379
        deployments:  # Changing these numbers restarts nothing.
          - name: Model
            max_surge_percent: 100  # A roll-out waits for a new GPU pod, so maxReplicas below has one to spare.
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
              target_ongoing_requests: 6
              upscale_delay_s: 10
              downscale_delay_s: 600
  rayClusterConfig:
    rayVersion: 2.61.0  # that of the image
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          terminationGracePeriodSeconds: 630
          containers:
            - name: head
              image: easel
              env: &env
                - name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S
                  value: "610"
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
                - {name: secrets, mountPath: /secrets, readOnly: true}
          volumes: &volumes
            - name: models
              persistentVolumeClaim: {claimName: easel-models}
            - name: secrets
              secret: {secretName: easel}
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 5
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 630
            containers:
              - name: worker
                image: easel
                env: *env
                resources:
                  limits: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                volumeMounts: *mounts
            volumes: *volumes
