# A cluster that stays up until it is deleted. docs/clusters.md says what it needs.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: distgpu
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000  # A secret's files belong to root, so the pod reads them by its group.
      volumes:
        - &tls {name: tls, secret: {secretName: distgpu-tls, defaultMode: 0440}}
      containers:
        - name: scheduler
          image: &image YOUR_REGISTRY/distgpu:0.1.0
          args: [dask, scheduler, --protocol, tls, --dashboard-address, "127.0.0.1:8787"]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          readinessProbe:
            exec:
              command:
                - python
                - -c
                - import urllib.request as u; u.urlopen("http://127.0.0.1:8787/health")
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 4Gi}
          volumeMounts:
            - &tls-mount {name: tls, mountPath: /etc/dask, readOnly: true}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: distgpu
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
  worker:
    replicas: 4  # one GPU each
    spec:
      automountServiceAccountToken: false
      securityContext: *user
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      volumes:
        - *tls
        - {name: data, persistentVolumeClaim: {claimName: distgpu-data}}
      containers:
        - name: worker
          image: *image
          args: [dask, cuda, worker, --name, $(DASK_WORKER_NAME), --protocol, tls,
                 --dashboard-address, "127.0.0.1:0"]
          env:
            # The operator would set a tcp:// address.
            - {name: DASK_SCHEDULER_ADDRESS, value: "tls://distgpu-scheduler:8786"}
          resources:
            requests: {cpu: "8", memory: 64Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: "1"}
          volumeMounts:
            - *tls-mount
            - {name: data, mountPath: /data}
