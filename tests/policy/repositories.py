"""The least that pip, apt and git each take for a repository, as files for a web server."""

import zipfile

from harness.commands import sh, write

WHEEL = "requests-1-py3-none-any.whl"
CONTROL = "Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"


def make_repositories(directory, files_url):
    """The index links to the wheel at `files_url`, as PyPI's does."""
    write(f"{directory}/simple/requests/index.html", f'<a href="{files_url}/{WHEEL}">{WHEEL}</a>')
    with zipfile.ZipFile(f"{directory}/{WHEEL}", "w") as wheel:
        wheel.writestr("requests.py", "")
        wheel.writestr("requests-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: requests\nVersion: 1\n")
        wheel.writestr("requests-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("requests-1.dist-info/RECORD", "")
    write("/tmp/package/DEBIAN/control", CONTROL)
    write(f"{directory}/debian/Packages", f"{CONTROL}Filename: ./sample.deb\n")
    sh(f"""cd {directory}/debian; dpkg-deb --build /tmp/package sample.deb
        printf 'Size: %s\\nSHA256: %.64s\\n' "$(stat -c%s sample.deb)" "$(sha256sum sample.deb)" >>Packages
        git init /tmp/source; cd /tmp/source; touch README; git add README
        git -c user.name=none -c user.email=none commit -m first
        git clone --bare . {directory}/sample.git; git -C {directory}/sample.git update-server-info""")
