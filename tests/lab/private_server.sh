# Run on the hub. Serves /srv/www by https to callers with a bearer token, puts a one-package
# apt source in it, and prints the certificate of the server's authority.
cd /root
key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -x509 $key -subj /CN=authority -keyout ca.key -out ca.pem
openssl req -x509 $key -subj /CN=hub -keyout hub.key -out hub.pem -CA ca.pem -CAkey ca.key \
    -addext subjectAltName=DNS:hub -addext basicConstraints=CA:FALSE
cat > server.py << 'END'
import http.server, ssl

class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Bearer hush":
            super().do_GET()
        else:
            self.send_error(401)

tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/root/hub.pem", "/root/hub.key")
server = http.server.HTTPServer(("", 8443), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
END
systemd-run --quiet --working-directory=/srv/www python3 /root/server.py
until ss -Hltn | grep -q :8443; do sleep 0.1; done

mkdir -p tiny/DEBIAN tiny/usr/bin /srv/www/apt
touch tiny/usr/bin/nerdctl
printf 'Package: tiny-runtime\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' > tiny/DEBIAN/control
dpkg-deb --build tiny /srv/www/apt/tiny.deb >&2
cd /srv/www/apt
{
    cat /root/tiny/DEBIAN/control
    printf 'Filename: tiny.deb\nSize: %s\nSHA256: %s\n' "$(stat -c %s tiny.deb)" "$(sha256sum tiny.deb | cut -c-64)"
} > Packages
cat /root/ca.pem
