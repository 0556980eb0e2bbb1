"""publish.py REGISTRY/NAME:TAG CONFIG_JSON USER:PASSWORD: pushes an image of busybox, with no engine."""

import base64, gzip, hashlib, io, json, subprocess, sys, tarfile, urllib.request

image, config, login = sys.argv[1:]
registry, reference = image.split("/", 1)
name, tag = reference.split(":")
repository = f"http://{registry}/v2/{name}"


def send(method, url, body=b"", media_type="application/octet-stream"):
    headers = {"Content-Type": media_type, "Authorization": "Basic " + base64.b64encode(login.encode()).decode()}
    return urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method))


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def upload(kind, content):
    place = send("POST", f"{repository}/blobs/uploads/").headers["Location"]
    send("PUT", f"{place}&digest={digest(content)}", content)
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(content), "size": len(content)}


def output(*argv):
    return subprocess.check_output(argv, text=True).split()


def busybox_tree():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:

        def add(path, **fields):
            entry = tarfile.TarInfo(path)
            for field, value in fields.items():
                setattr(entry, field, value)
            tar.addfile(entry)

        for folder, mode in [("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)]:
            add(folder, type=tarfile.DIRTYPE, mode=mode)
        tar.add("/usr/bin/busybox", "bin/busybox")
        for applet in sorted(set(output("busybox", "--list")) - {"busybox"}):
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
    return archive.getvalue()


tree = busybox_tree()
description = {
    "os": "linux",
    "architecture": output("dpkg", "--print-architecture")[0],
    "config": json.loads(config),
    "rootfs": {"type": "layers", "diff_ids": [digest(tree)]},
}
manifest = {
    "schemaVersion": 2,
    "mediaType": "application/vnd.oci.image.manifest.v1+json",
    "config": upload("config.v1+json", json.dumps(description).encode()),
    "layers": [upload("layer.v1.tar+gzip", gzip.compress(tree, compresslevel=1, mtime=0))],
}
send("PUT", f"{repository}/manifests/{tag}", json.dumps(manifest).encode(), manifest["mediaType"])
