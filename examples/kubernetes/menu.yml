# For --instance-types. Each type says what its nodes have, and how to select them.
InstanceTypes:
  cpu:
    Price: 1
  a100:
    Price: 3
    GPU: {DeviceCount: 4, VRAM: 40GiB, HardwareTarget: "8.0", DriverVersion: "12.2"}
    Kubernetes:
      NodeSelector: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-40GB}
  h100:
    Price: 6
    GPU: {DeviceCount: 2, VRAM: 81559MiB, HardwareTarget: "9.0", DriverVersion: "13.0"}
    Kubernetes:
      NodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
