# Cuts off the steps that have no NetworkAccess. The cluster's network plugin must enforce policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: cwl-cuda-no-network}
spec:
  podSelector: {matchLabels: {cwl-cuda/network: none}}
  policyTypes: [Ingress, Egress]
