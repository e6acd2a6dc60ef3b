#!/usr/bin/env bash
# serve.sh SERVICE PORT: runs one of the benchmark's servers in the foreground.
# serve.sh tables:       makes the database that each MariaDB starts from.
set -euo pipefail
service=$1 port=${2:-}
home=/tmp/$service-$port
mkdir -p "$home"
cd "$home"

# The data is on tmpfs and never flushed, so that the disk stays out of the figures.
MARIADB=(--no-defaults --user=root --datadir="$home/data" --socket="$home/socket" --skip-name-resolve --skip-ssl
  --innodb-log-file-size=16M --innodb-buffer-pool-size=64M --innodb-flush-log-at-trx-commit=0 --innodb-use-native-aio=0)

case $service in
  echo) exec /share/load serve "$port" ;;
  upload | download)
    # The benchmark kills an iperf3 that hangs (status 137). Start it again then.
    until iperf3 --server --version4 --json --port "$port" --pidfile pid >/dev/null || (($? != 137)); do rm pid; done
    ;;
  sockperf) exec sockperf server --tcp --ip 0.0.0.0 --port "$port" ;;
  redis) exec redis-server --port "$port" --bind 0.0.0.0 --protected-mode no --save '' ;;
  nginx | https)
    [[ $service == nginx ]] ||
      tls="ssl_certificate /share/server.pem; ssl_certificate_key /share/server.pem; ssl_session_tickets off;"
    head -c 1024 /dev/zero >index.html
    truncate --size=256M large
    cat >nginx.conf <<END
daemon off; user root; pid $home/pid; worker_rlimit_nofile 16384;
events { worker_connections 8192; }
http {
  access_log off; keepalive_requests 1000000000;
  client_body_temp_path $home; proxy_temp_path $home; fastcgi_temp_path $home; uwsgi_temp_path $home; scgi_temp_path $home;
  server { listen $port ${tls:+ssl} backlog=4096; ${tls:-} root $home; location /large { sendfile on; } }
}
END
    exec nginx -e stderr -c "$home/nginx.conf" ;;
  tinyproxy)
    printf 'Port %s\nLogLevel Critical\nLogFile "/dev/null"\nMaxClients 1000\n' "$port" >tinyproxy.conf
    exec tinyproxy -d -c tinyproxy.conf ;;
  mariadb)
    tar -xf /share/tables.tar --no-same-owner
    exec mariadbd "${MARIADB[@]}" --skip-grant-tables --bind-address=0.0.0.0 --port="$port" ;;
  tables)
    mariadb-install-db "${MARIADB[@]}"
    mariadbd "${MARIADB[@]}" --skip-grant-tables --skip-networking &
    trap 'jobs -p | xargs -r kill' EXIT
    until [[ -S socket ]]; do kill -0 $!; sleep 0.1; done
    mariadb-admin --no-defaults --skip-ssl --socket=socket create sbtest
    sysbench oltp_read_write --mysql-socket=socket prepare
    kill $!
    wait
    tar -cf /share/tables.tar data ;;
  *) echo "serve.sh: no service is named \"$service\"" >&2; exit 2 ;;
esac
