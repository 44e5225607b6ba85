import trustme


def issue(authority: trustme.CA, trusted: trustme.CA, directory, names=("worker.invalid",), **options):
    """The variables for a worker. By default the certificate names no host of the job, since only the chain counts."""
    directory.mkdir(exist_ok=True)
    certificate = authority.issue_cert(*names, **options)
    (directory / "CERT").write_bytes(b"".join(blob.bytes() for blob in certificate.cert_chain_pems))
    certificate.private_key_pem.write_to_path(directory / "KEY")
    trusted.cert_pem.write_to_path(directory / "CA")
    return {f"RPCDIST_TLS_{name}": str(directory / name) for name in ("CERT", "KEY", "CA")}
