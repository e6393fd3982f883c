# Runs one workflow on a cluster of its own, which the operator then deletes.
# docs/clusters.md says what it needs.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distgpu-job
spec:
  cluster:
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
            dask.org/cluster-name: distgpu-job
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
          volumes: &volumes
            - *tls
            - {name: data, persistentVolumeClaim: {claimName: distgpu-data}}
          containers:
            - name: worker
              image: *image
              args: [dask, cuda, worker, --name, $(DASK_WORKER_NAME), --protocol, tls,
                     --dashboard-address, "127.0.0.1:0"]
              env:
                # The operator would set a tcp:// address.
                - &address {name: DASK_SCHEDULER_ADDRESS, value: "tls://distgpu-job-scheduler:8786"}
              resources:
                requests: {cpu: "8", memory: 64Gi}
                limits: {memory: 64Gi, nvidia.com/gpu: "1"}
              volumeMounts: &mounts
                - *tls-mount
                - {name: data, mountPath: /data}
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: *user
      volumes: *volumes
      initContainers:
        - name: doctor
          image: *image
          # As many workers as there are replicas above.
          args: [distgpu, doctor, --scheduler, $(DASK_SCHEDULER_ADDRESS), --workers, "4"]
          env:
            - *address
            # Nodes may have to start and pull the image: 10 minutes for the scheduler's, and
            # five times 4 for the workers'.
            - {name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT, value: 10m}
            - {name: DASK_DISTGPU__WORKER_TIMEOUT, value: 4m}
          volumeMounts: *mounts
      containers:
        - name: run
          image: *image
          args: [distgpu, run, /data/workflow.yaml, --scheduler, $(DASK_SCHEDULER_ADDRESS)]
          env:
            - *address
          resources:
            requests: {cpu: "1", memory: 8Gi}
          volumeMounts: *mounts
