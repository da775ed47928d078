# Backs up the network demo each night, to a volume of its own. Apply it in the network's namespace,
# after two edits: your image in place of spanmq:latest, and that namespace in place of `default` in
# the last line. Then try it: kubectl create job first --from cronjob/demo-backup
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: demo-backups}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 20Gi}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: demo-backup}
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: 21600
      template:
        spec:
          # The network's own admin, which may read every queue.
          serviceAccountName: demo-spanmq-admin
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            fsGroup: 65532 # Leave this out on OpenShift, which assigns one.
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: backup
              image: spanmq:latest
              imagePullPolicy: IfNotPresent
              # The file of the night before stays until the new one is whole.
              args: [backup, /backups/demo.bak, -s, "demo-spanmq:7400", --ca, /spanmq/ca.crt, --token-file, /spanmq/token]
              volumeMounts:
                - {name: backups, mountPath: /backups}
                - {name: spanmq, mountPath: /spanmq, readOnly: true}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
          volumes:
            - name: backups
              persistentVolumeClaim: {claimName: demo-backups}
            - name: spanmq
              projected:
                sources:
                  - configMap: {name: demo-spanmq-ca}
                  - serviceAccountToken: {path: token, audience: spanmq.io/default/demo} # spanmq.io/NAMESPACE/NETWORK
