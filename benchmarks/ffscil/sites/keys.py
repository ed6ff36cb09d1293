"""The server's certificate and the sites' keys. Each private key is made where it is used, and never travels."""

import hashlib
import ipaddress
import os
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ffscil.errors import UserError
from ffscil.sites.names import numbered_sites, site_name

CERTIFICATE, SERVER_KEY = "server.crt", "server.key"
PRIVATE_SUFFIX, PUBLIC_SUFFIX = ".key", ".pub"
CURVE = ec.SECP384R1()  # as Flower's own keys have
VALID_DAYS = 825
MOST_KEY_BYTES = 100_000
SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))  # only Linux has them


def make_server_keys(folder: Path, hosts: list[str]) -> Path:
    """Make a self-signed certificate for the names or addresses under which sites reach the server."""
    key, now = ec.generate_private_key(CURVE), datetime.now(UTC)
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "ffscil server")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=VALID_DAYS))
        .add_extension(x509.SubjectAlternativeName([_host_entry(host) for host in hosts]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    _write_pair(folder / SERVER_KEY, key, folder / CERTIFICATE, certificate.public_bytes(serialization.Encoding.PEM))
    return folder / CERTIFICATE


def _host_entry(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not host.isascii() or not all(part.replace("-", "").replace("_", "").isalnum() for part in host.split(".")):
            raise UserError(
                f"{host!r} is no host name or IP address. Give it without a port, as in fl.example.org or 10.0.0.5."
            ) from None
        return x509.DNSName(host)


def make_site_key(folder: Path, name: str) -> Path:
    name, key = site_name(name), ec.generate_private_key(CURVE)
    if name.lower() + PRIVATE_SUFFIX == SERVER_KEY:
        raise UserError(f"A site cannot be called '{name}', since {SERVER_KEY} is the server's. Choose another name.")
    _write_pair(folder / (name + PRIVATE_SUFFIX), key, folder / (name + PUBLIC_SUFFIX), public_bytes(key.public_key()))
    return folder / (name + PUBLIC_SUFFIX)


def _write_pair(private_path: Path, key: ec.EllipticCurvePrivateKey, public_path: Path, public: bytes) -> None:
    for path in (private_path, public_path):
        if path.exists():
            raise UserError(f"{path} exists already, and is kept. Delete it if you want a new key, or change --out.")
    private_path.parent.mkdir(parents=True, exist_ok=True)
    secret = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with open(os.open(private_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(secret)
    public_path.write_bytes(public)


def public_bytes(key: ec.EllipticCurvePublicKey) -> bytes:
    """Encode a public key in the form by which Flower knows a node."""
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def key_from_name(name: str) -> ec.EllipticCurvePrivateKey:
    """Derive a key for trials on loopback. It tells the sites apart, and anybody who knows the name can make it."""
    return ec.derive_private_key(int.from_bytes(hashlib.sha256(name.encode()).digest()), CURVE)


def is_another_users(port: int, peer_port: int = 0) -> bool:
    """Say whether a socket on this machine belongs to neither this user nor root. A listening one has the peer port 0.

    Without keys, this is all that keeps the machine's other users from posing as the server or a site.
    """
    for table in (table for table in SOCKET_TABLES if table.exists()):
        for line in table.read_text().splitlines()[1:]:
            _, local, peer, _, _, _, _, user, *_ = line.split()
            is_that_socket = local.endswith(f":{port:04X}") and peer.endswith(f":{peer_port:04X}")
            if is_that_socket and int(user) not in (0, os.getuid()):
                return True
    return False


def known_sites(folder: Path) -> dict[str, bytes]:
    """Read the public key of each site that the server admits, in client order."""
    paths = [path for path in _files(folder) if path.suffix.lower() == PUBLIC_SUFFIX]
    if not paths:
        raise UserError(f"{folder} has no site's public key. Copy into it the NAME.pub that `ffscil keys site` made.")
    path_of = {site_name(path.stem): path for path in paths}
    keys = {name: _public_key(path_of[name]) for name in numbered_sites(path.stem for path in paths)}
    if len(set(keys.values())) < len(keys):
        raise UserError(f"Two of the {PUBLIC_SUFFIX} files in {folder} hold the same key. Give each site its own.")
    return keys


def _public_key(path: Path) -> bytes:
    try:
        key = serialization.load_pem_public_key(_read(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise UserError(f"{path} is not a site's public key. Replace it with the one that `ffscil keys site` made.")
    return public_bytes(key)


def own_key(folder: Path, name: str | None) -> tuple[str, ec.EllipticCurvePrivateKey]:
    """Read a site's name and private key. `name` chooses among several."""
    paths = {site_name(p.stem): p for p in _files(folder) if p.suffix == PRIVATE_SUFFIX and p.name != SERVER_KEY}
    if name is None and len(paths) > 1:
        raise UserError(f"{folder} has the keys of several sites ({', '.join(paths)}). Choose one with --name.")
    name = name or next(iter(paths), "NAME")
    if name not in paths:
        raise UserError(f"{folder} has no {name}{PRIVATE_SUFFIX}. Make it with `ffscil keys site {name}`.")
    try:
        key = serialization.load_pem_private_key(_read(paths[name]), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise UserError(f"{paths[name]} is not a site's private key. Make a new one with `ffscil keys site`.")
    return name, key


def server_identity(folder: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(folder / CERTIFICATE, folder / SERVER_KEY, password="")
    except OSError as error:
        raise UserError(
            f"Cannot use {CERTIFICATE} and {SERVER_KEY} in {folder} ({error}). Make them with `ffscil keys server`."
        ) from error
    return context


def trust_in_server(folder: Path) -> ssl.SSLContext:
    """Make a TLS context that trusts the server's certificate, and none of the system's authorities."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(folder / CERTIFICATE)
    except OSError as error:
        raise UserError(
            f"Cannot use {folder / CERTIFICATE} ({error}). Copy that file from the server's keys into {folder}."
        ) from error
    return context


def _files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"--keys names {folder}, which is not a folder. Give the folder that `ffscil keys` wrote to.")
    return sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MOST_KEY_BYTES)
