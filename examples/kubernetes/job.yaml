# One run on two pods, with nothing but Kubernetes: kubectl apply -f shared.yaml -f job.yaml
# The headless service gives the first pod the name train-0.train, where the others meet it.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore  # pre-empted: a new pod resumes the run, and no retry is used up
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # saved after SIGTERM to any pod, or lost contact with one that failed
        onExitCodes: {operator: In, values: [75, 143]}
      - action: FailJob  # a mistake in the config, which would come again
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: train
      serviceAccountName: sunformer
      restartPolicy: Never
      terminationGracePeriodSeconds: 30  # raise it for a model that takes longer to save
      containers:
        - name: train
          image: registry.example.com/sunformer
          args: [train, --config=default, --workdir=/data/runs/job]
          resources:
            limits:
              nvidia.com/gpu: "1"
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: sunformer}
