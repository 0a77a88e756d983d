---
# Source: migfit/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: migfit-agent
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: migfit
      app.kubernetes.io/component: agent
  policyTypes: [Ingress]
---
# Source: migfit/templates/network-policy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: migfit
      app.kubernetes.io/component: controller
  policyTypes: [Ingress]
  # No selector names the API server on every cluster, so a port is open to all until its callers are listed.
  ingress:
    - ports: [{port: 8080, protocol: TCP}]
    - ports: [{port: 8443, protocol: TCP}]

---
# Source: migfit/templates/controller.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
spec:
  maxUnavailable: 1
  # A replica that never gets ready must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: migfit
      app.kubernetes.io/component: controller

---
# Source: migfit/templates/agent-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: migfit-agent
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
---
# Source: migfit/templates/controller-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
---
# Source: migfit/templates/webhook.yaml
# The controller fills this in, and the caBundle below.
apiVersion: v1
kind: Secret
metadata:
  name: migfit
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
---
# Source: migfit/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: gpunodes.migfit.io
spec:
  group: migfit.io
  names:
    categories:
    - migfit
    kind: GpuNode
    plural: gpunodes
    singular: gpunode
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.role
      name: Role
      type: string
    - jsonPath: .status.summary.cards
      name: Cards
      type: string
    - jsonPath: .status.summary.layout
      name: Layout
      type: string
    - jsonPath: .status.summary.busy
      name: Busy
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'One node''s GPUs: their slices, who holds them, and their peaks.'
        properties:
          spec:
            description: The layout that the controller wants, and its receipts for
              finished runs.
            properties:
              cards:
                description: A card that is not named here is left as it is.
                items:
                  properties:
                    draining:
                      description: These take no new pod, so that their room comes
                        free for a larger one.
                      items:
                        pattern: ^[^@]+@[0-9]{1,3}$
                        type: string
                      type: array
                    slices:
                      description: Each is a profile and the memory slot at which
                        it starts.
                      items:
                        pattern: ^[^@]+@[0-9]{1,3}$
                        type: string
                      type: array
                    uuid:
                      type: string
                    whole:
                      description: MIG is to be off, and there are no slices.
                      type: boolean
                  required:
                  - slices
                  - uuid
                  type: object
                type: array
              recordedRuns:
                description: IDs of finished runs that are now in their GpuWorkloads,
                  so that the agent can forget them.
                items:
                  type: string
                type: array
            type: object
          status:
            nullable: true
            properties:
              agent:
                description: The agent that last read the cards.
                nullable: true
                properties:
                  bootId:
                    default: ""
                    description: The Node's, at the time. A status of an earlier boot
                      does not count as served.
                    type: string
                  driverVersion:
                    default: ""
                    type: string
                  hasManagementSpec:
                    default: false
                    description: NVIDIA's toolkit has written a CDI spec of the kind
                      management.nvidia.com/gpu.
                    type: boolean
                  version:
                    default: ""
                    type: string
                type: object
              cards:
                default: []
                items:
                  properties:
                    devices:
                      default: []
                      description: The slices, or with MIG off the card itself.
                      items:
                        properties:
                          busy:
                            default: false
                            description: Allocated to a pod, or used by some process.
                            type: boolean
                          holders:
                            items:
                              properties:
                                container:
                                  default: ""
                                  type: string
                                decision:
                                  nullable: true
                                  type: string
                                namespace:
                                  default: ""
                                  type: string
                                peak:
                                  description: The largest sample so far.
                                  nullable: true
                                  pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                                  type: string
                                pod:
                                  default: ""
                                  type: string
                                podUid:
                                  default: ""
                                  type: string
                              type: object
                            type: array
                          memory:
                            default: 0Mi
                            pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                            type: string
                          slice:
                            nullable: true
                            pattern: ^[^@]+@[0-9]{1,3}$
                            type: string
                          unhealthy:
                            description: The fault for which it takes no new pod.
                            nullable: true
                            type: string
                          unhealthyCause:
                            description: The kind of that fault.
                            enum:
                            - NoPermission
                            - NoCdiSpec
                            - MigSwitch
                            - InUse
                            - Lost
                            - ResetRequired
                            - BadMemory
                            - Hung
                            - NoProfiles
                            - Xid
                            - Other
                            - null
                            nullable: true
                            type: string
                          uuid:
                            description: Absent on a slice that has no single compute
                              instance of its own size, which is never offered.
                            nullable: true
                            type: string
                        type: object
                      type: array
                    found:
                      description: How it was before migfit served it, until `migfit
                        restore` has put that back.
                      nullable: true
                      properties:
                        migEnabled:
                          default: false
                          type: boolean
                        slices:
                          default: []
                          items:
                            pattern: ^[^@]+@[0-9]{1,3}$
                            type: string
                          type: array
                      type: object
                    index:
                      default: 0
                      format: uint32
                      minimum: 0
                      type: integer
                    migEnabled:
                      default: false
                      type: boolean
                    model:
                      default: ""
                      type: string
                    problem:
                      description: What the driver last refused.
                      nullable: true
                      type: string
                    problemCause:
                      description: The kind of that problem, if it is a known one.
                      enum:
                      - NoPermission
                      - NoCdiSpec
                      - MigSwitch
                      - InUse
                      - Lost
                      - ResetRequired
                      - BadMemory
                      - Hung
                      - NoProfiles
                      - Xid
                      - Other
                      - null
                      nullable: true
                      type: string
                    switchable:
                      description: The planner may turn MIG on or off while the card
                        is idle.
                      type: boolean
                    unhealthy:
                      description: The fault for which the whole card takes no new
                        pod.
                      nullable: true
                      type: string
                    unhealthyCause:
                      description: The kind of that fault.
                      enum:
                      - NoPermission
                      - NoCdiSpec
                      - MigSwitch
                      - InUse
                      - Lost
                      - ResetRequired
                      - BadMemory
                      - Hung
                      - NoProfiles
                      - Xid
                      - Other
                      - null
                      nullable: true
                      type: string
                    uuid:
                      default: ""
                      type: string
                  type: object
                type: array
              finishedRuns:
                default: []
                description: Runs that wait to be recorded.
                items:
                  properties:
                    namespace:
                      default: ""
                      type: string
                    podUid:
                      default: ""
                      type: string
                    record:
                      default:
                        container: ""
                        id: ""
                        node: ""
                        outcome: CutShort
                        pod: ""
                      properties:
                        capacity:
                          description: The memory of the slice or card.
                          nullable: true
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        carriedOn:
                          description: It logged that it was out of memory, and did
                            not fail.
                          type: boolean
                        causeIsHidden:
                          description: It failed under a launcher that hid the reason,
                            which may have been memory.
                          type: boolean
                        container:
                          default: ""
                          type: string
                        created:
                          description: When the pod was created, or the waiting pod
                            that it replaced. Absent for a container's restart.
                          format: date-time
                          nullable: true
                          type: string
                        decision:
                          nullable: true
                          type: string
                        ended:
                          format: date-time
                          nullable: true
                          type: string
                        failedAllocation:
                          description: The size of the allocation that ran out of
                            memory, where the framework's message gives it.
                          nullable: true
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        fellBackToCpu:
                          description: A JAX program that ran, and never reached the
                            GPU.
                          type: boolean
                        fraction:
                          description: The value under that name.
                          format: double
                          nullable: true
                          type: number
                        fractionName:
                          description: Which of JAX's two names for its memory fraction
                            was set.
                          enum:
                          - XLA_CLIENT_MEM_FRACTION
                          - XLA_PYTHON_CLIENT_MEM_FRACTION
                          - null
                          nullable: true
                          type: string
                        framework:
                          enum:
                          - jax
                          - alphafold3
                          - openpi
                          - pytorch
                          - tensorflow
                          - paddle
                          - vllm
                          - sglang
                          - llm-server
                          - none
                          - null
                          nullable: true
                          type: string
                        id:
                          default: ""
                          description: The start of the container's ID. A server's
                            Steady runs add their peak, and an OOM that it outlives
                            adds -oom.
                          type: string
                        node:
                          default: ""
                          type: string
                        outcome:
                          default: CutShort
                          description: Steady is a server whose peak has stood for
                            long; OutOfMemory is the GPU's; CutShort is a run that
                            was deleted, evicted or lost.
                          enum:
                          - Succeeded
                          - Steady
                          - OutOfMemory
                          - Failed
                          - CutShort
                          type: string
                        owner:
                          description: The pod's owner, such as Job/train, CronJob/nightly
                            or Deployment/serve.
                          nullable: true
                          type: string
                        partlyWatched:
                          description: Part of the run was not sampled.
                          type: boolean
                        peak:
                          description: The largest sample. Absent if no process was
                            seen on the GPU.
                          nullable: true
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        pod:
                          default: ""
                          type: string
                        poolOf:
                          description: The framework whose pool the probe reported.
                          enum:
                          - jax
                          - alphafold3
                          - openpi
                          - pytorch
                          - tensorflow
                          - paddle
                          - vllm
                          - sglang
                          - llm-server
                          - none
                          - null
                          nullable: true
                          type: string
                        probed:
                          description: What the framework's own counters said.
                          nullable: true
                          properties:
                            fragmentation:
                              default: 0Mi
                              description: The pool less the live peak. A preallocated
                                pool leaves this much unused.
                              pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                              type: string
                            livePeak:
                              default: 0Mi
                              description: The most that the program's data took at
                                once.
                              pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                              type: string
                            outsidePool:
                              default: 0Mi
                              description: The CUDA context and libraries.
                              pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                              type: string
                            pool:
                              default: 0Mi
                              description: What the framework's allocator held.
                              pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                              type: string
                          type: object
                        pythonPath:
                          description: The image's, which the probe must extend.
                          nullable: true
                          type: string
                        reserved:
                          description: Memory was taken up front, so the peak is not
                            a need.
                          type: boolean
                        seconds:
                          format: uint32
                          minimum: 0
                          nullable: true
                          type: integer
                        setup:
                          description: What the webhook knew and did, against which
                            a run is read.
                          properties:
                            device:
                              description: The least memory that its device could
                                have.
                              nullable: true
                              pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                              type: string
                            fraction:
                              description: The JAX fraction that it was given.
                              format: double
                              nullable: true
                              type: number
                            framework:
                              description: The framework that it was taken for.
                              enum:
                              - jax
                              - alphafold3
                              - openpi
                              - pytorch
                              - tensorflow
                              - paddle
                              - vllm
                              - sglang
                              - llm-server
                              - none
                              - null
                              nullable: true
                              type: string
                            hidesPythonPath:
                              description: The pod's PYTHONPATH hid the image's.
                              type: boolean
                            image:
                              description: A hash of the image's name.
                              type: string
                            isServer:
                              description: It is started again whenever it ends.
                              type: boolean
                            isShrunk:
                              description: migfit chose that device, and it could
                                have had a larger one.
                              type: boolean
                            launch:
                              description: A hash of the command and the Secrets,
                                where those could set variables.
                              type: string
                            relation:
                              description: How it stands to related work. Absent for
                                a server, and for a pod that names its workload.
                              nullable: true
                              properties:
                                settings:
                                  default: ""
                                  description: Hashes of the names and values in which
                                    related work may differ.
                                  type: string
                                shared:
                                  default: ""
                                  description: A hash of what related work has in
                                    common.
                                  type: string
                              type: object
                            swallowsOom:
                              description: Its program does not fail when it runs
                                out of memory, so only its log can tell.
                              type: boolean
                          type: object
                        size:
                          description: The pod's migfit.io/size.
                          format: double
                          nullable: true
                          type: number
                        slice:
                          description: Where it ran, if it was seen on a GPU.
                          nullable: true
                          type: string
                        smCount:
                          format: uint32
                          minimum: 0
                          nullable: true
                          type: integer
                        unified:
                          description: Unified memory let it spill to the host, so
                            the device showed nothing of its need.
                          type: boolean
                        waitSeconds:
                          description: From then until a node took the pod.
                          format: uint32
                          minimum: 0
                          nullable: true
                          type: integer
                      type: object
                    workload:
                      default: ""
                      type: string
                  type: object
                type: array
              message:
                default: ""
                description: Why the agent has that role.
                type: string
              models:
                default: []
                description: What each model of card can be carved into, as the driver
                  reports it.
                items:
                  properties:
                    computeCapability:
                      description: 'The major number: 7 for a V100 or a T4.'
                      format: uint32
                      minimum: 0
                      nullable: true
                      type: integer
                    memory:
                      default: 0Mi
                      description: What programs can use, with MIG off.
                      pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                      type: string
                    name:
                      default: ""
                      type: string
                    profiles:
                      default: []
                      items:
                        properties:
                          computeSlices:
                            default: 0
                            format: uint32
                            minimum: 0
                            type: integer
                          maxInstances:
                            default: 0
                            format: uint32
                            minimum: 0
                            type: integer
                          memory:
                            default: 0Mi
                            pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                            type: string
                          name:
                            default: ""
                            type: string
                          slots:
                            default: 0
                            description: How many of the card's memory slots it covers.
                            format: uint32
                            minimum: 0
                            type: integer
                          smCount:
                            default: 0
                            format: uint32
                            minimum: 0
                            type: integer
                          starts:
                            default: []
                            description: The slots at which it may start.
                            items:
                              format: uint32
                              minimum: 0
                              type: integer
                            type: array
                        type: object
                      type: array
                    reserved:
                      description: What the driver keeps for itself, on top of that.
                      nullable: true
                      pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                      type: string
                  type: object
                type: array
              problem:
                description: Why the agent can do nothing here. The cards are then
                  as it last saw them.
                enum:
                - NoDriver
                - NoLibrary
                - NoCard
                - null
                nullable: true
                type: string
              role:
                default: Measuring
                description: 'Serving: migfit carves and advertises the devices. Measuring:
                  it only watches them.'
                enum:
                - Measuring
                - Serving
                type: string
              summary:
                default:
                  busy: ""
                  cards: ""
                  layout: ""
                properties:
                  busy:
                    default: ""
                    type: string
                  cards:
                    default: ""
                    type: string
                  layout:
                    default: ""
                    type: string
                type: object
            type: object
        required:
        - spec
        title: GpuNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: migfit/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    helm.sh/resource-policy: keep
  name: gpuworkloads.migfit.io
spec:
  group: migfit.io
  names:
    categories:
    - migfit
    kind: GpuWorkload
    plural: gpuworkloads
    singular: gpuworkload
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.framework
      name: Framework
      type: string
    - jsonPath: .status.totalRuns
      name: Runs
      type: integer
    - jsonPath: .status.advice.peak
      name: Peak
      type: string
    - jsonPath: .status.advice.need
      name: Need
      type: string
    - jsonPath: .status.advice.resource
      name: Advice
      type: string
    - jsonPath: .status.advice.reason
      name: Reason
      priority: 1
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The measured runs of one kind of work, and the slice that they
          call for.
        properties:
          spec:
            description: The owner's limits. A pod that declares its memory is bound
              only by policy and maxSlowdown.
            properties:
              marginPercent:
                description: What is added to a peak, in place of the margin that
                  migfit learns. It is never less than 1 GiB.
                format: uint32
                maximum: 1000
                minimum: 0
                nullable: true
                type: integer
              maxMemory:
                description: No slice larger than this is given, even to measure,
                  or after running out of memory.
                nullable: true
                pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                type: string
              maxSlowdown:
                description: How many times slower than on a full card a run may be,
                  by the curve in status.speed. The default is the namespace's.
                format: double
                minimum: 1
                nullable: true
                type: number
              minMemory:
                description: The least need that is assumed, such as 12Gi.
                nullable: true
                pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                type: string
              policy:
                description: balanced chooses a device by speed and load, and smallest
                  the least that fits. The default is the namespace's.
                enum:
                - balanced
                - smallest
                - null
                nullable: true
                type: string
              profile:
                description: A profile, such as 2g.20gb, that is given whatever the
                  history says.
                nullable: true
                pattern: ^[0-9]{1,2}g\.[0-9]{1,4}gb[a-z.-]{0,12}$
                type: string
            type: object
            x-kubernetes-validations:
            - message: minMemory is above maxMemory
              optionalOldSelf: true
              rule: '!has(self.minMemory) || !has(self.maxMemory) || !quantity(self.minMemory).isGreaterThan(quantity(self.maxMemory))
                || oldSelf.hasValue() && oldSelf.value().?minMemory.orValue('''')
                == self.minMemory && oldSelf.value().?maxMemory.orValue('''') == self.maxMemory'
          status:
            nullable: true
            properties:
              advice:
                default:
                  reason: ""
                description: For an input as large as the latest run's.
                properties:
                  need:
                    nullable: true
                    pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                    type: string
                  peak:
                    nullable: true
                    pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                    type: string
                  reason:
                    default: ""
                    type: string
                  resource:
                    nullable: true
                    type: string
                type: object
              droppedUntil:
                description: The latest end of a run that the history has dropped.
                  It holds every run that ended later.
                format: date-time
                nullable: true
                type: string
              framework:
                enum:
                - jax
                - alphafold3
                - openpi
                - pytorch
                - tensorflow
                - paddle
                - vllm
                - sglang
                - llm-server
                - none
                - null
                nullable: true
                type: string
              history:
                default: []
                description: The latest runs and the largest, oldest first.
                items:
                  properties:
                    capacity:
                      description: The memory of the slice or card.
                      nullable: true
                      pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                      type: string
                    carriedOn:
                      description: It logged that it was out of memory, and did not
                        fail.
                      type: boolean
                    causeIsHidden:
                      description: It failed under a launcher that hid the reason,
                        which may have been memory.
                      type: boolean
                    container:
                      default: ""
                      type: string
                    created:
                      description: When the pod was created, or the waiting pod that
                        it replaced. Absent for a container's restart.
                      format: date-time
                      nullable: true
                      type: string
                    decision:
                      nullable: true
                      type: string
                    ended:
                      format: date-time
                      nullable: true
                      type: string
                    failedAllocation:
                      description: The size of the allocation that ran out of memory,
                        where the framework's message gives it.
                      nullable: true
                      pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                      type: string
                    fellBackToCpu:
                      description: A JAX program that ran, and never reached the GPU.
                      type: boolean
                    fraction:
                      description: The value under that name.
                      format: double
                      nullable: true
                      type: number
                    fractionName:
                      description: Which of JAX's two names for its memory fraction
                        was set.
                      enum:
                      - XLA_CLIENT_MEM_FRACTION
                      - XLA_PYTHON_CLIENT_MEM_FRACTION
                      - null
                      nullable: true
                      type: string
                    framework:
                      enum:
                      - jax
                      - alphafold3
                      - openpi
                      - pytorch
                      - tensorflow
                      - paddle
                      - vllm
                      - sglang
                      - llm-server
                      - none
                      - null
                      nullable: true
                      type: string
                    id:
                      default: ""
                      description: The start of the container's ID. A server's Steady
                        runs add their peak, and an OOM that it outlives adds -oom.
                      type: string
                    node:
                      default: ""
                      type: string
                    outcome:
                      default: CutShort
                      description: Steady is a server whose peak has stood for long;
                        OutOfMemory is the GPU's; CutShort is a run that was deleted,
                        evicted or lost.
                      enum:
                      - Succeeded
                      - Steady
                      - OutOfMemory
                      - Failed
                      - CutShort
                      type: string
                    owner:
                      description: The pod's owner, such as Job/train, CronJob/nightly
                        or Deployment/serve.
                      nullable: true
                      type: string
                    partlyWatched:
                      description: Part of the run was not sampled.
                      type: boolean
                    peak:
                      description: The largest sample. Absent if no process was seen
                        on the GPU.
                      nullable: true
                      pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                      type: string
                    pod:
                      default: ""
                      type: string
                    poolOf:
                      description: The framework whose pool the probe reported.
                      enum:
                      - jax
                      - alphafold3
                      - openpi
                      - pytorch
                      - tensorflow
                      - paddle
                      - vllm
                      - sglang
                      - llm-server
                      - none
                      - null
                      nullable: true
                      type: string
                    probed:
                      description: What the framework's own counters said.
                      nullable: true
                      properties:
                        fragmentation:
                          default: 0Mi
                          description: The pool less the live peak. A preallocated
                            pool leaves this much unused.
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        livePeak:
                          default: 0Mi
                          description: The most that the program's data took at once.
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        outsidePool:
                          default: 0Mi
                          description: The CUDA context and libraries.
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        pool:
                          default: 0Mi
                          description: What the framework's allocator held.
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                      type: object
                    pythonPath:
                      description: The image's, which the probe must extend.
                      nullable: true
                      type: string
                    reserved:
                      description: Memory was taken up front, so the peak is not a
                        need.
                      type: boolean
                    seconds:
                      format: uint32
                      minimum: 0
                      nullable: true
                      type: integer
                    setup:
                      description: What the webhook knew and did, against which a
                        run is read.
                      properties:
                        device:
                          description: The least memory that its device could have.
                          nullable: true
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        fraction:
                          description: The JAX fraction that it was given.
                          format: double
                          nullable: true
                          type: number
                        framework:
                          description: The framework that it was taken for.
                          enum:
                          - jax
                          - alphafold3
                          - openpi
                          - pytorch
                          - tensorflow
                          - paddle
                          - vllm
                          - sglang
                          - llm-server
                          - none
                          - null
                          nullable: true
                          type: string
                        hidesPythonPath:
                          description: The pod's PYTHONPATH hid the image's.
                          type: boolean
                        image:
                          description: A hash of the image's name.
                          type: string
                        isServer:
                          description: It is started again whenever it ends.
                          type: boolean
                        isShrunk:
                          description: migfit chose that device, and it could have
                            had a larger one.
                          type: boolean
                        launch:
                          description: A hash of the command and the Secrets, where
                            those could set variables.
                          type: string
                        relation:
                          description: How it stands to related work. Absent for a
                            server, and for a pod that names its workload.
                          nullable: true
                          properties:
                            settings:
                              default: ""
                              description: Hashes of the names and values in which
                                related work may differ.
                              type: string
                            shared:
                              default: ""
                              description: A hash of what related work has in common.
                              type: string
                          type: object
                        swallowsOom:
                          description: Its program does not fail when it runs out
                            of memory, so only its log can tell.
                          type: boolean
                      type: object
                    size:
                      description: The pod's migfit.io/size.
                      format: double
                      nullable: true
                      type: number
                    slice:
                      description: Where it ran, if it was seen on a GPU.
                      nullable: true
                      type: string
                    smCount:
                      format: uint32
                      minimum: 0
                      nullable: true
                      type: integer
                    unified:
                      description: Unified memory let it spill to the host, so the
                        device showed nothing of its need.
                      type: boolean
                    waitSeconds:
                      description: From then until a node took the pod.
                      format: uint32
                      minimum: 0
                      nullable: true
                      type: integer
                  type: object
                type: array
              leavesFraction:
                description: A run fell back to the CPU after it was given a JAX fraction,
                  so none is given any more.
                type: boolean
              observedGeneration:
                description: The generation of the spec that the advice follows.
                format: int64
                nullable: true
                type: integer
              sizes:
                description: For each size in the history, smallest first.
                items:
                  properties:
                    advice:
                      default:
                        reason: ""
                      description: For a pod that is not retried. One that is may
                        be given less.
                      properties:
                        need:
                          nullable: true
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        peak:
                          nullable: true
                          pattern: ^[0-9]{1,15}(\.[0-9]{1,15})?(Mi|Gi|Ti)$
                          type: string
                        reason:
                          default: ""
                          type: string
                        resource:
                          nullable: true
                          type: string
                      type: object
                    runs:
                      default: 0
                      format: uint32
                      minimum: 0
                      type: integer
                    size:
                      format: double
                      nullable: true
                      type: number
                    times:
                      description: The median time of its successful runs on each
                        profile.
                      items:
                        properties:
                          profile:
                            default: ""
                            description: '`whole` is a card with MIG off.'
                            type: string
                          seconds:
                            default: 0
                            format: uint32
                            minimum: 0
                            type: integer
                        type: object
                      type: array
                  type: object
                type: array
              speed:
                description: How fast it runs on each device that the cluster has,
                  the smallest first.
                items:
                  properties:
                    device:
                      default: ""
                      description: A profile, or a card with MIG off, such as `whole
                        45.0 GiB`.
                      type: string
                    seconds:
                      description: For an input as large as the latest run's.
                      format: uint32
                      minimum: 0
                      nullable: true
                      type: integer
                    slowdown:
                      default: 0
                      description: How many times as long a run takes there as on
                        a full card of the largest size.
                      format: double
                      type: number
                    timedRuns:
                      default: 0
                      description: With none, the figures are predicted.
                      format: uint32
                      minimum: 0
                      type: integer
                  type: object
                type: array
              totalRuns:
                default: 0
                description: All runs ever recorded, those that the history has dropped
                  included.
                format: uint64
                minimum: 0
                type: integer
            type: object
        required:
        - spec
        title: GpuWorkload
        type: object
    served: true
    storage: true
    subresources:
      status: {}

---
# Source: migfit/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: migfit-agent
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [migfit.io], resources: [gpunodes], verbs: [list, watch, create]}
  - {apiGroups: [migfit.io], resources: [gpunodes/status], verbs: [patch]}
---
# Source: migfit/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
rules:
  - {apiGroups: [""], resources: [nodes, resourcequotas, limitranges], verbs: [list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
  # To annotate a pod with its slice and peak, to replace one that waits, and to preempt. The chart's policy lets it delete no other.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  # To give the new pod the old one's place in line, to mark one that is preempted, and to set nominatedNodeName.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # To replace a pod that restarts in place on a slice too small.
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  # To preempt the pods that break the fewest budgets.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # To zero the device counts of a node whose agent has crashed.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To tell whether a pod repeats earlier work.
  - {apiGroups: [""], resources: [configmaps], verbs: [get]}
  # To check a namespace's claim for JAX's compilation cache before a pod is made to depend on it.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # To know which nodes a pod's bound volumes allow.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For deadlines and retries, to count a Job's replaced pods, and to resume one that an earlier release suspended.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch]}
  - {apiGroups: [migfit.io], resources: [gpunodes], verbs: [list, watch, patch]}
  - {apiGroups: [migfit.io], resources: [gpuworkloads], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [migfit.io], resources: [gpuworkloads/status], verbs: [update]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [migfit]
    verbs: [list, watch, patch]
---
# Source: migfit/templates/user-rbac.yaml
# Whoever can view a namespace can read its GpuWorkloads.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: migfit-view
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [migfit.io], resources: [gpuworkloads], verbs: [get, list, watch]}
---
# Source: migfit/templates/user-rbac.yaml
# A GpuWorkload's owner sets its limits, or deletes it to have the work measured afresh.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: migfit-edit
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [migfit.io], resources: [gpuworkloads], verbs: [create, update, patch, delete]}

---
# Source: migfit/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: migfit-agent
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: migfit-agent}
subjects:
  - {kind: ServiceAccount, name: migfit-agent, namespace: "migfit-system"}

---
# Source: migfit/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: migfit-controller}
subjects:
  - {kind: ServiceAccount, name: migfit-controller, namespace: "migfit-system"}
---
# Source: migfit/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [migfit]
    verbs: [list, watch, update]
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [migfit], verbs: [get, patch]}
  # RBAC cannot confine this verb to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
# Source: migfit/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: migfit-controller}
subjects:
  - {kind: ServiceAccount, name: migfit-controller, namespace: "migfit-system"}

---
# Source: migfit/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: migfit
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
spec:
  selector:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/component: controller
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: metrics, port: 8080, targetPort: health}
---
# Source: migfit/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: migfit-agent
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: migfit
      app.kubernetes.io/component: agent
  updateStrategy:
    # Two agents on one node would take the kubelet's registration from each other, and fail pods.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: agent
        app.kubernetes.io/name: migfit
    spec:
      serviceAccountName: migfit-agent
      # The driver leaves out processes that the caller's PID namespace cannot see.
      hostPID: true
      # Time to zero the device counts and to let bound pods in.
      terminationGracePeriodSeconds: 90
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      containers:
        # It has no probes: the kubelet could not tell a slow driver from a dead agent, and a kill can fail pods.
        - name: agent
          image: "migfit:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - "--peak-interval=2m"
            - "--steady-after=24h"
            - "--recover-after=10m"
            - "--host-state-dir=/var/lib/migfit"
            - --pod-logs-dir=/var/log/pods
            - --log-format=json
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: RUST_LOG, value: "warn,migfit=info"}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
          # Carving needs the driver's capability devices, which some toolkits give to privileged containers only.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          resources:
            requests:
              cpu: 20m
              memory: 64Mi
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: state, mountPath: /var/lib/migfit}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            # The specs there show whether NVIDIA's runtime is in a mode that envvar does not work with.
            - {name: cdi-generated, mountPath: /var/run/cdi, readOnly: true}
      volumes:
        # This one does not move with the kubelet's root.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/migfit", type: DirectoryOrCreate}
        - name: pod-logs
          hostPath: {path: "/var/log/pods", type: DirectoryOrCreate}
        - name: cdi-generated
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}

---
# Source: migfit/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: migfit-controller
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
  namespace: "migfit-system"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: migfit
      app.kubernetes.io/component: controller
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: controller
        app.kubernetes.io/name: migfit
    spec:
      serviceAccountName: migfit-controller
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: migfit
              app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "migfit:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --check-path
            - --certificate-lifetime=2160h
            - --default-policy=balanced
            - --log-format=json
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: RUST_LOG, value: "warn,migfit=info"}
          ports:
            - {name: webhook, containerPort: 8443}
            - {name: health, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: health}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
---
# Source: migfit/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: migfit
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
webhooks:
  - name: pods.migfit.io
    admissionReviewVersions: [v1]
    clientConfig:
      service: {name: migfit, namespace: "migfit-system", path: /mutate}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
      # Only for the dry run by which the controller checks that pods would reach the webhook.
      - {apiGroups: [migfit.io], apiVersions: [v1alpha1], resources: [gpuworkloads], operations: [CREATE]}
    failurePolicy: Ignore
    reinvocationPolicy: Never
    sideEffects: None
    timeoutSeconds: 5
    namespaceSelector:
      matchExpressions:
        - {key: migfit.io/mode, operator: Exists}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system, "migfit-system"]}
    matchConditions:
      - name: asks-for-a-gpu
        expression: >-
          request.resource.resource == 'gpuworkloads'
          ? object.metadata.?generateName.orValue('') == 'migfit-webhook-check-'
          : (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
            container.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/')))
          || 'migfit.io/admitted' in object.metadata.?annotations.orValue({})

---
# Source: migfit/templates/policy.yaml
# RBAC cannot say "its own node" or "only these fields", so this policy does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: migfit
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes/status], operations: [UPDATE]}
      - {apiGroups: [migfit.io], apiVersions: ["*"], resources: [gpunodes, gpunodes/status], operations: [CREATE, UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [DELETE]}
  matchConditions:
    - name: written-by-migfit
      expression: >-
        request.userInfo.username in ['agent', 'controller'].map(component,
          'system:serviceaccount:migfit-system:migfit-' + component)
  variables:
    - name: isNode
      expression: request.resource.resource == 'nodes'
    - name: tokenNodes
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
    # Comparing one way misses what was removed, and the other way what was added.
    - name: bothWays
      expression: "[{'a': dyn(object), 'b': dyn(oldObject)}, {'a': dyn(oldObject), 'b': dyn(object)}]"
  validations:
    - message: migfit may delete only a pod that has no node, or that it has marked as preempted
      expression: >-
        request.operation != 'DELETE' || dyn(oldObject).spec.?nodeName.orValue('') == ''
        || dyn(oldObject).?status.?conditions.orValue([]).exists(condition, condition.type == 'DisruptionTarget'
          && condition.status == 'True' && condition.?reason.orValue('') == 'PreemptionByMigfit')
    - message: an agent may write only to its own node
      expression: request.userInfo.username.endsWith('-controller') || object.metadata.name in variables.tokenNodes
    - message: migfit may not change a Node's metadata
      expression: >-
        !variables.isNode || variables.bothWays.all(way, way.a.metadata.all(field,
          field == 'managedFields' || way.a.metadata[?field] == way.b.metadata[?field]))
    - message: migfit may change nothing in a Node's status but GPU counts
      expression: >-
        !variables.isNode || variables.bothWays.all(way, way.a.status.all(field,
          field in ['capacity', 'allocatable']
            ? way.a.status[field].all(name, name.matches('^nvidia[.]com/(gpu$|mig-)')
                || way.a.status[?field][?name] == way.b.status[?field][?name])
            : way.a.status[?field] == way.b.status[?field]))
---
# Source: migfit/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: migfit
  labels:
    app.kubernetes.io/name: migfit
    app.kubernetes.io/instance: migfit
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: migfit
  validationActions: [Deny]
