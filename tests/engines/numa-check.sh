# Runs inside qemu-numa.sh's guest: strict memory binding on each kind of node, by cwl-cuda itself
# without a container, and by runc with the same CPUs and nodes as --cpuset-cpus and --cpuset-mems.
set -e
export PYTHONPATH=/site PYTHONHOME=/usr CWL_CUDA_STATE_DIR=/tmp/state
echo 'gpus: [{uuid: GPU-a, cpus: 0-1}, {uuid: GPU-b, cpus: 2-3}, {uuid: GPU-c, cpus: 4}]' > /machine.yml
cat > /bundle/rootfs/job <<'J'
echo $(grep _allowed_list /proc/self/status | cut -f2) $(grep heap /proc/self/numa_maps | cut -d' ' -f2)
J
check() {  # GPU, its CPUs, the nodes that are right
  seen=$(CUDA_VISIBLE_DEVICES=$1 python3 -m cwl_cuda exec --machine /machine.yml --memory-binding strict -- sh /bundle/rootfs/job)
  echo "no container: $seen"; [ "$seen" = "$2 0-1,3 bind:$3" ]
  sed "s/@CPUS@/$2/; s/@MEMS@/$3/" /bundle/template.json > /bundle/config.json
  seen=$(runc run --no-pivot -b /bundle c)
  echo "runc: $seen"; [ "$seen" = "$2 $3 default" ]
}
check 0 0-1 0,3   # node 3 has no CPUs, like a GH200's GPU memory
check 1 2-3 1,3
check 2 4 0,3     # node 2 has no memory
