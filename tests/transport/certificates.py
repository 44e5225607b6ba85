import trustme


def issue(authority: trustme.CA, trusted: trustme.CA, directory, **options):
    """The variables for a worker. The certificate names no host of the job, since only the chain counts."""
    directory.mkdir(exist_ok=True)
    certificate = authority.issue_cert("worker.invalid", **options)
    blobs = {"CERT": certificate.cert_chain_pems[0], "KEY": certificate.private_key_pem, "CA": trusted.cert_pem}
    for name, blob in blobs.items():
        blob.write_to_path(str(directory / name))
    return {f"RPCDIST_TLS_{name}": str(directory / name) for name in blobs}
