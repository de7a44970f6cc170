# For --k8s-template. Keep the parts that your cluster needs.
metadata:
  labels:
    kueue.x-k8s.io/queue-name: gpu-queue
spec:
  imagePullSecrets: [{name: registry-login}]
  tolerations:
  - {key: dedicated, value: genomics, effect: NoSchedule}
  # These two parts meet the "restricted" Pod Security Standard, for a runner that is not root.
  securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
  containers:
  - securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
