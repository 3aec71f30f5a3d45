#!/bin/bash
# Process 1 of a node. Usage: node_init.sh NODE_DIR
set -euo pipefail
node=$1

# What follows would wreck a host. Only in a fresh namespace does a script have this id.
if [ $$ != 1 ]; then
  echo "node_init.sh must run in namespaces of its own; use \`make cluster-up\`" >&2
  exit 1
fi

hostname "$(basename "$node")"
mount -t tmpfs tmpfs /run
mount --bind "$node/var/lib" /var/lib
mount --bind "$node/var/log" /var/log

# The kubelet and containerd tune the kernel and make cgroups, which we share with the host.
# Without `bind`, a remount would reach the host's mounts too.
for target in $(findmnt --submounts --list --noheadings --output TARGET /sys); do
  mount -o remount,bind,ro "$target"
done
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
mount --bind /dev/null /dev/kmsg

# The kubelet won't start unless it reads these values.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p /run)
  echo "${setting#*=}" > "$file"
  mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /
echo 1 > /proc/sys/net/ipv4/ip_forward

containerd --config "$node/containerd.toml" &>> /var/log/containerd.log &
kube-proxy --config "$node/kube-proxy.json" &>> /var/log/kube-proxy.log &
until [ -S /run/containerd/containerd.sock ]; do
  kill -0 %1
  sleep 0.05
done
# containerd listens before it has recovered its pods, and a kubelet that asks meanwhile exits.
until kubelet --config "$node/kubelet.json" --kubeconfig "$KUBECONFIG" --node-ip "$NODE_IP" \
  &>> /var/log/kubelet.log; do
  [[ $(tail -n 1 /var/log/kubelet.log) == *"server is not initialized yet"* ]] || break
done &

wait -n || true
tail -n 8 /var/log/{containerd,kube-proxy,kubelet}.log
exit 1
