# make run puts the host's static BusyBox beside this file, so that no registry is needed.
FROM scratch
COPY busybox /busybox
COPY index.html /site/index.html
USER 65534:65534
ENTRYPOINT ["/busybox", "httpd", "-f", "-p", "8080", "-h", "/site"]
STOPSIGNAL SIGKILL
