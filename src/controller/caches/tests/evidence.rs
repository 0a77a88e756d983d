//! What related runs, steady peaks and failures do to the next pod.

use super::*;

const LARGE: &str = "nvidia.com/mig-3g.40gb";

#[derive(Clone, Copy)]
enum End {
    PeaksAt(u64),
    SteadyAt(u64),
    Fails,
    OutOfMemory,
}

fn lab() -> Cluster {
    Cluster {
        default_policy: Policy::Smallest,
        ..a100s(1)
    }
}

fn running(command: &str) -> Value {
    let mut pod = asking(GPU);
    pod["spec"]["containers"][0]["command"] = command.split(' ').collect();
    pod
}

fn owned(pod: Value, version: &str, kind: &str, name: &str) -> Value {
    let owner =
        json!({"apiVersion": version, "kind": kind, "name": name, "uid": name, "controller": true});
    merged(pod, json!({"metadata": {"ownerReferences": [owner]}}))
}

fn with_index(pod: &Value, index: u32) -> Value {
    merged(
        pod.clone(),
        json!({"metadata": {"annotations": {owner::COMPLETION_INDEX: index.to_string()}}}),
    )
}

impl Cluster {
    /// Returns the pod of a new Job.
    fn job(&mut self, pod: Value, spec: Value) -> Value {
        let name = format!("j{}", self.jobs.len());
        let metadata = json!({"name": name, "uid": name, "namespace": "lab"});
        self.jobs
            .push(json!({"metadata": metadata, "spec": spec, "status": {"failed": 0}}));
        owned(pod, "batch/v1", "Job", &name)
    }

    /// Admits the pod and ends it, as the kubelet, the Job controller and the recorder would. Returns it as admitted.
    async fn run(&mut self, pod: &Value, end: End) -> Value {
        let pod = admit(&self.caches(), pod).await;
        let admitted = pod["metadata"]["annotations"][names::ADMITTED]
            .as_str()
            .unwrap();
        let admitted = serde_json::from_str::<Value>(admitted).unwrap()["main"].take();
        let (outcome, gib, message) = match end {
            End::PeaksAt(gib) => ("Succeeded", gib, None),
            End::SteadyAt(gib) => ("Steady", gib, None),
            End::Fails => ("Failed", 1, Some("Aborted")),
            End::OutOfMemory => ("OutOfMemory", 1, Some("CUDA out of memory")),
        };
        let status = json!({"name": "main", "state": {"terminated": {"exitCode": u8::from(message.is_some()), "message": message}}});
        let ended = json!({"spec": {"nodeName": "a"}, "status": {"phase": "Failed", "containerStatuses": [status]}});
        let ended = stored(merged(pod.clone(), ended), self.pods.len());
        let record = json!({
            "outcome": outcome, "peak": format!("{gib}Gi"), "capacity": admitted["setup"]["device"], "setup": admitted["setup"],
            "framework": admitted["setup"]["framework"].as_str().unwrap_or("jax"), "ended": ended["metadata"]["creationTimestamp"],
        });
        self.pods.push(ended);
        let owner = &pod["metadata"]["ownerReferences"][0]["name"];
        if let Some(job) = self
            .jobs
            .iter_mut()
            .find(|job| message.is_some() && job["metadata"]["name"] == *owner)
        {
            job["status"]["failed"] = (job["status"]["failed"].as_u64().unwrap() + 1).into();
        }
        let name = &admitted["workload"];
        match self.workloads.iter_mut().find(|workload| workload["metadata"]["name"] == *name) {
            Some(workload) => workload["status"]["history"].as_array_mut().unwrap().push(record),
            None => self.workloads.push(json!({"metadata": {"name": name, "namespace": "lab"}, "spec": {}, "status": {"history": [record]}})),
        }
        pod
    }

    async fn run_job(&mut self, command: &str, end: End) -> Value {
        let pod = self.job(running(command), json!({}));
        self.run(&pod, end).await
    }

    async fn runs_on(&mut self, pod: &Value, ends: &[End]) -> Vec<String> {
        let mut resources = Vec::new();
        for end in ends {
            resources.push(resource(&self.run(pod, *end).await));
        }
        resources
    }
}

async fn after_three_of_a_sweep() -> Cluster {
    let mut cluster = lab();
    for seed in 1..=3 {
        let command =
            format!("python train.py --batch 8 --width=1 --knob 1 --lr 0.{seed} --seed={seed}");
        assert_eq!(
            resource(&cluster.run_job(&command, End::PeaksAt(6)).await),
            FULL
        );
    }
    cluster
}

const FOURTH: &str = "python train.py --batch 8 --width=1 --knob 1 --lr 3e-4 --seed=4";

#[tokio::test]
async fn the_fourth_of_a_sweep_gets_a_slice_and_its_frameworks_variables() {
    let mut cluster = after_three_of_a_sweep().await;
    let pod = cluster.run_job(FOURTH, End::PeaksAt(6)).await;
    assert_eq!(resource(&pod), SMALL);
    assert!(
        decision(&pod).ends_with("related runs agree, and 3 earlier runs peaked at up to 6.0 GiB."),
        "{}",
        decision(&pod)
    );
    assert!(
        pod["spec"]["containers"][0]["env"]
            .to_string()
            .contains("MEM_FRACTION")
    );
}

#[tokio::test]
async fn a_sweep_is_related_however_its_settings_are_passed() {
    for (command, args, expected) in [
        (None, "--lr 0.N --seed N", SMALL),
        (None, "--lr=0.N --out /results/N", SMALL),
        (None, "0.N N", SMALL),
        (None, "lr=0.N seed=N", SMALL),
        (None, "model.lr=0.N +seed=N", SMALL),
        (None, "train --lr 0.N", SMALL),
        (Some("./run.sh"), "0.N N", SMALL),
        (Some("sh"), "-c cd\t/w&&python\ttrain.py\t--lr\t0.N", SMALL),
        (None, "/opt/train-N --lr 0.1", FULL),
        (Some("nice"), "/opt/train-N --lr 0.1", FULL),
    ] {
        let mut cluster = lab();
        let mut last = Value::Null;
        for number in 1..=4 {
            let mut pod = asking(GPU);
            let container = &mut pod["spec"]["containers"][0];
            container["command"] = json!(command.map(|command| [command]));
            container["args"] = args.replace('N', &number.to_string()).split(' ').collect();
            let pod = cluster.job(pod, json!({}));
            last = cluster.run(&pod, End::PeaksAt(6)).await;
        }
        assert_eq!(resource(&last), expected, "{command:?} {args}");
    }
}

#[tokio::test]
async fn related_work_differs_in_nothing_that_is_known_to_drive_memory() {
    let mut cluster = after_three_of_a_sweep().await;
    let with = |command: &str, container: Value| {
        let mut pod = running(command);
        pod["spec"]["containers"][0] = merged(pod["spec"]["containers"][0].take(), container);
        pod
    };
    let variable = |name| json!({"env": [{"name": name, "value": "2"}]});
    for (pod, expected) in [
        (with(FOURTH, json!({"image": "lab/tool:1.1"})), SMALL),
        (with(FOURTH, variable("FOLD")), SMALL),
        (with(FOURTH, variable("BATCH_SIZE")), FULL),
        (with(FOURTH, json!({"image": "lab/other:1.0"})), FULL),
        (with(FOURTH, json!({"workingDir": "/other"})), FULL),
        (running(&FOURTH.replace("--batch 8", "--batch 64")), FULL),
        (running(&FOURTH.replace("--width=1", "--width=2")), FULL),
        (running(&FOURTH.replace("train.py", "eval.py")), FULL),
        (running(&format!("{FOURTH} --params big.yaml")), FULL),
    ] {
        let pod = cluster.job(pod, json!({}));
        assert_eq!(cluster.gives(&pod).await, expected, "{}", pod["spec"]);
    }
}

#[tokio::test]
async fn related_work_is_no_proof_for_a_pod_without_a_retry() {
    let mut cluster = after_three_of_a_sweep().await;
    let pod = cluster.job(running(FOURTH), json!({"backoffLimit": 0}));
    let pod = admit(&cluster.caches(), &pod).await;
    assert_eq!(resource(&pod), FULL);
    assert!(
        decision(&pod).contains("with one migfit.io/workload"),
        "{}",
        decision(&pod)
    );
}

#[tokio::test]
async fn a_setting_that_was_seen_to_drive_memory_is_measured_afresh() {
    let mut cluster = after_three_of_a_sweep().await;
    let turned = |knob: u32, seed: u32| {
        FOURTH
            .replace("--knob 1", &format!("--knob {knob}"))
            .replace("seed=4", &format!("seed={seed}"))
    };
    let pod = cluster.job(running(&turned(2, 4)), json!({}));
    assert_eq!(
        cluster.runs_on(&pod, &[End::Fails, End::PeaksAt(30)]).await,
        [SMALL, FULL]
    );
    for (knob, expected) in [(1, SMALL), (2, FULL), (3, FULL)] {
        let pod = cluster.job(running(&turned(knob, 5)), json!({}));
        assert_eq!(cluster.gives(&pod).await, expected, "{knob}");
    }
}

#[tokio::test]
async fn later_indexes_and_moving_tags_shrink_where_the_runs_agree() {
    for (peaks, expected) in [([6, 6, 6], SMALL), ([6, 2, 6], FULL)] {
        let mut cluster = lab();
        let indexed = cluster.job(
            running("python shard.py"),
            json!({"completions": 9, "parallelism": 2}),
        );
        let mut moving = running("python nightly.py");
        moving["spec"]["containers"][0]["image"] = "lab/tool:latest".into();
        let moving = cluster.job(moving, json!({}));
        for (index, peak) in (0..).zip(peaks) {
            for pod in [&with_index(&indexed, index), &moving] {
                assert_eq!(resource(&cluster.run(pod, End::PeaksAt(peak)).await), FULL);
            }
        }
        assert_eq!(cluster.gives(&with_index(&indexed, 3)).await, expected);
        assert_eq!(cluster.gives(&moving).await, expected);
    }
}

#[tokio::test]
async fn any_failure_on_a_slice_gets_a_full_card_and_one_there_too_gives_it_back() {
    let mut cluster = lab();
    cluster.run_job("python a.py", End::PeaksAt(6)).await;
    let bare = running("python a.py");
    let job = cluster.job(bare.clone(), json!({}));
    for pod in [bare, job] {
        assert_eq!(
            cluster
                .runs_on(&pod, &[End::Fails, End::Fails, End::PeaksAt(6)])
                .await,
            [SMALL, FULL, SMALL]
        );
    }
}

#[tokio::test]
async fn an_error_text_makes_the_step_smaller_but_the_last_try_is_no_guess() {
    let mut cluster = lab();
    cluster.run_job("python a.py", End::PeaksAt(6)).await;
    let pod = cluster.job(running("python a.py"), json!({"backoffLimit": 2}));
    assert_eq!(
        cluster.runs_on(&pod, &[End::OutOfMemory; 2]).await,
        [SMALL, "nvidia.com/mig-2g.20gb"]
    );
    // Another Job's success proves a slice for the workload, but not for this Job's input.
    let other = cluster.job(running("python a.py"), json!({"backoffLimit": 0}));
    assert_eq!(
        cluster.runs_on(&other, &[End::PeaksAt(25); 2]).await,
        [FULL, LARGE]
    );
    assert_eq!(cluster.gives(&pod).await, FULL);
}

#[tokio::test]
async fn the_retry_of_an_index_gets_its_full_card_whatever_its_siblings_do() {
    let mut cluster = lab();
    let named = merged(
        running("python a.py"),
        json!({"metadata": {"annotations": {names::WORKLOAD: "w"}}}),
    );
    let pod = cluster.job(named, json!({"completions": 9, "parallelism": 2}));
    let mut given = Vec::new();
    for (index, end) in [
        (0, End::PeaksAt(6)),
        (1, End::Fails),
        (2, End::PeaksAt(6)),
        (3, End::PeaksAt(6)),
        (1, End::PeaksAt(30)),
    ] {
        given.push(resource(&cluster.run(&with_index(&pod, index), end).await));
    }
    assert_eq!(given, [FULL, SMALL, FULL, SMALL, FULL]);
}

#[tokio::test]
async fn a_declared_need_that_was_out_of_memory_is_not_repeated() {
    let mut cluster = lab();
    assert_eq!(
        cluster
            .runs_on(&small_job(), &[End::OutOfMemory, End::PeaksAt(25)])
            .await,
        [SMALL, FULL]
    );
    let (pod, warnings) = review(&cluster.caches(), &small_job(), true).await;
    assert_eq!(resource(&pod), LARGE);
    assert!(
        warnings
            .to_string()
            .contains("a run was out of memory on 9.5 GiB: raise its migfit.io/memory"),
        "{warnings}"
    );
}

#[tokio::test]
async fn a_server_shrinks_with_a_margin_where_its_namespace_says_so_and_grows_again() {
    let bare = |command| {
        merged(
            running(command),
            json!({"spec": {"restartPolicy": "Always"}}),
        )
    };
    let replica = |command| owned(bare(command), "apps/v1", "ReplicaSet", "r");
    let (light, heavier, vllm) = (
        replica("python a.py"),
        replica("python b.py"),
        replica("vllm serve m"),
    );
    let mut cluster = lab();
    for (pod, peak) in [(&light, 6), (&heavier, 8), (&vllm, 6)] {
        cluster.run(pod, End::SteadyAt(peak)).await;
    }
    assert_eq!(cluster.gives(&light).await, FULL);

    cluster.annotations = json!({names::SHRINK_SERVERS: "true"});
    assert_eq!(
        cluster.gives(&heavier).await,
        "nvidia.com/mig-2g.20gb",
        "15% more would fit the smallest"
    );
    assert_eq!(cluster.gives(&vllm).await, FULL);
    assert_eq!(
        cluster.gives(&bare("python a.py")).await,
        FULL,
        "nothing would replace it"
    );
    assert_eq!(
        cluster
            .runs_on(&light, &[End::OutOfMemory, End::Fails, End::SteadyAt(30)])
            .await,
        [SMALL, "nvidia.com/mig-2g.20gb", FULL]
    );
}

#[tokio::test]
async fn where_no_full_card_can_be_had_a_failure_gets_the_largest_slice() {
    for end in [End::Fails, End::OutOfMemory] {
        let mut cluster = lab();
        let hard = json!({format!("requests.{GPU}"): "0", format!("requests.{SMALL}"): "7", format!("requests.{LARGE}"): "2"});
        cluster.quotas =
            vec![json!({"metadata": {"name": "q", "namespace": "lab"}, "spec": {"hard": hard}})];
        assert_eq!(
            cluster
                .runs_on(&small_job(), &[end, End::PeaksAt(25)])
                .await,
            [SMALL, LARGE]
        );
    }
}

#[tokio::test]
async fn a_deadline_goes_by_the_pods_own_time_and_with_none_gets_a_full_card() {
    let mut cluster = a100s(1);
    let with_deadline = |pod| merged(pod, json!({"spec": {"activeDeadlineSeconds": 3600}}));
    for epochs in [100, 1, 1, 1] {
        cluster
            .run_job(&format!("python a.py --epochs {epochs}"), End::PeaksAt(6))
            .await;
    }
    for (workload, seconds) in cluster.workloads.iter_mut().zip([3000, 60]) {
        for record in workload["status"]["history"].as_array_mut().unwrap() {
            record["seconds"] = seconds.into();
        }
    }
    cluster = cluster.with_pods(vec![asking(FULL); 9]);
    let run_of = |epochs: u32| with_deadline(running(&format!("python a.py --epochs {epochs}")));
    assert_ne!(cluster.gives(&run_of(1)).await, FULL);
    assert_eq!(cluster.gives(&run_of(100)).await, FULL);
    assert_eq!(cluster.gives(&with_deadline(small_job())).await, FULL);
}
