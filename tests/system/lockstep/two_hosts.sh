# Runs a program as two ranks on two hosts, and cuts the link between them once it has left the mark `running`.
# This shell's own network namespace is the first host. Both are new, and have no other link.
set -eu
folder=$SHARDSTEP_TEST_FOLDER
PATH=$PATH:/usr/sbin:/sbin

unshare --net --uts sh -c "hostname second && touch '$folder/second' && exec sleep 200" &
second=$!
trap 'kill $second' EXIT
until [[ -e $folder/second ]]; do sleep 0.05; kill -0 $second; done

hostname first
ip link add wire type veth peer name wire netns $second
ip address add 192.0.2.1/24 dev wire
nsenter -t $second --net ip address add 192.0.2.2/24 dev wire
for device in lo wire; do
    ip link set $device up
    nsenter -t $second --net ip link set $device up
done

# mpirun reaches the second host through this, as it would through ssh.
cat > "$folder/agent" << END
#!/bin/sh
shift
exec nsenter -t $second --net --uts sh -c "\$*"
END
chmod +x "$folder/agent"

mpirun --allow-run-as-root --bind-to none --host first,192.0.2.2 -np 2 --mca plm_rsh_agent "$folder/agent" \
    --mca btl self,tcp --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire "$@" < /dev/null &
job=$!
until [[ -e $folder/running ]]; do sleep 0.05; kill -0 $job; done
ip link set wire down
touch "$folder/cut"

# The ranks must end by themselves. mpirun then waits for its daemon on the other host, so the link comes back.
for mark in "$folder"/pid-*; do
    while [[ -e /proc/${mark##*-} ]]; do sleep 0.05; done
done
ip link set wire up
wait $job
