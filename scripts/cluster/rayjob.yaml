# kubectl apply -f rayjob.yaml, with KubeRay 1.2 or later. Set the image and the volume claim first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ballast-aftersales
spec:
  entrypoint: >-
    python -m verl.trainer.main_ppo --config-name aftersales
    +gpus=nodes trainer.nnodes=2 trainer.default_local_dir=/shared/runs/aftersales
  backoffLimit: 3  # each retry resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  runtimeEnvYAML: |
    env_vars:
      HF_HOME: /shared/huggingface
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # keeps verl's actors on the GPU nodes
      template:
        spec:
          containers:
            - name: head
              image: &image YOUR_IMAGE  # with Ballast's gpu extra and flash-attn
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: YOUR_READ_WRITE_MANY_CLAIM}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
                volumeMounts: *mounts
            volumes: *volumes
