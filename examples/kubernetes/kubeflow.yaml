# One run on two nodes under Kubeflow Trainer: kubectl apply -f shared.yaml -f kubeflow.yaml
# The runtime is Kubeflow's JAX policy with our image, the workdir's volume, and restarts.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: sunformer
  labels:
    trainer.kubeflow.org/framework: jax
spec:
  mlPolicy:
    numNodes: 1
    jax: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 3
        rules:
          - name: preempted
            action: RestartJobSetAndIgnoreMaxRestarts
            onJobFailureReasons: [PodFailurePolicy]
      replicatedJobs:
        - name: node  # Kubeflow looks for this name, this label and the container's name
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              podFailurePolicy:  # marks a pre-emption, for the rule above
                rules:
                  - action: FailJob
                    onPodConditions:
                      - {type: DisruptionTarget, status: "True"}
                  - action: FailJob
                    onExitCodes: {operator: In, values: [143]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 30
                  containers:
                    - name: node
                      image: registry.example.com/sunformer
                      volumeMounts:
                        - {name: data, mountPath: /data}
                  volumes:
                    - name: data
                      persistentVolumeClaim: {claimName: sunformer}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {apiGroup: trainer.kubeflow.org, kind: TrainingRuntime, name: sunformer}
  trainer:
    numNodes: 2
    command: [sunformer, train, --config=default, --workdir=/data/runs/kubeflow]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: "1"
