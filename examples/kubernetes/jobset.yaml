# One run on two pods that wait in a queue: kubectl apply -f shared.yaml -f jobset.yaml
# Keep the lines of the scheduler that your cluster has, and name your own queue.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
  labels:
    kueue.x-k8s.io/queue-name: team  # Kueue
    kai.scheduler/queue: team  # KAI
spec:
  failurePolicy:
    maxRestarts: 3
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: workers
      replicas: 1  # JAX joins the pods of one Job. For more pods, raise the two counts below
      template:
        spec:
          completionMode: Indexed
          completions: 2
          parallelism: 2
          backoffLimit: 0
          podFailurePolicy:  # marks a pre-emption, for the rule above
            rules:
              - action: FailJob
                onPodConditions:
                  - {type: DisruptionTarget, status: "True"}
              - action: FailJob
                onExitCodes: {operator: In, values: [143]}
          template:
            metadata:
              labels:
                kai.scheduler/queue: team  # KAI
              # For half a GPU under KAI, put this in place of the limit below:
              # annotations: {gpu-fraction: "0.5"}
            spec:
              schedulerName: kai-scheduler  # KAI
              serviceAccountName: sunformer
              restartPolicy: Never
              terminationGracePeriodSeconds: 30  # raise it for a model that takes longer to save
              containers:
                - name: train
                  image: registry.example.com/sunformer
                  args: [train, --config=default, --workdir=/data/runs/jobset]
                  resources:
                    limits:
                      nvidia.com/gpu: "1"
                  volumeMounts:
                    - {name: data, mountPath: /data}
              volumes:
                - name: data
                  persistentVolumeClaim: {claimName: sunformer}
