# What the other manifests need. Apply it first: kubectl apply -f shared.yaml
# The workdir, which every pod of a job mounts.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sunformer
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
# JAX finds a Job's other pods by asking the API server, as this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sunformer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sunformer
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sunformer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sunformer
subjects:
  - kind: ServiceAccount
    name: sunformer
