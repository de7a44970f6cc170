# A menu for `cwl-cuda plan --instance-types` and `--backend slurm`. The prices are made up.
InstanceTypes:
  cpu:
    {VCPUs: 16, RAM: 64GiB, IncludedScratch: 200GB, Price: 0.6}
  t4:
    VCPUs: 8
    RAM: 32GiB
    IncludedScratch: 200GB
    Price: 0.9
    GPU: {Stack: cuda, DeviceCount: 2, HardwareTarget: "7.5", DriverVersion: "12.4", VRAM: 15GiB}
    Slurm: {Gres: "gpu:t4"}
  a100:
    VCPUs: 32
    RAM: 256GiB
    IncludedScratch: 1TB
    Price: 4.1
    GPU: {Stack: cuda, DeviceCount: 4, HardwareTarget: "8.0", DriverVersion: "12.4", VRAM: 40GiB}
    Slurm: {Gres: "gpu:a100", Constraint: nvlink}
