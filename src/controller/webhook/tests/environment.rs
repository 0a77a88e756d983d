//! The variables that are set.

use super::*;

const OLD: &str = "XLA_PYTHON_CLIENT_MEM_FRACTION";
const NEW: &str = "XLA_CLIENT_MEM_FRACTION";
const PREALLOCATE: &str = "XLA_PYTHON_CLIENT_PREALLOCATE";

#[test]
fn a_measured_jax_pod_gets_its_allocator_set_for_the_slice() {
    let admitted = measured(6000).admit(&plain());
    let expected = [
        (PREALLOCATE, "false"),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
        (OLD, "0.89"),
        (NEW, ""),
        ("CUDA_VISIBLE_DEVICES", "0"),
    ];
    assert_eq!(
        (admitted.resource(), admitted.env()),
        (SMALL, expected.into())
    );
    assert_eq!(admitted.warnings, "");
}

#[test]
fn the_pods_own_values_are_replaced_in_place_and_named_but_never_repeated() {
    let variables = json!([
        {"name": NEW, "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}},
        {"name": "CUDA_VISIBLE_DEVICES", "value": "hunter2"},
        {"name": "USES", "value": "$(CUDA_VISIBLE_DEVICES)"},
        {"name": "CUDA_VISIBLE_DEVICES", "value": "hunter2"},
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"},
    ]);
    let admitted = measured(6000).admit(&pod(json!({}), json!({"env": variables})));
    let expected = [
        (NEW, "0.89"),
        (OLD, ""),
        ("CUDA_VISIBLE_DEVICES", "0"),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true"),
        ("USES", "$(CUDA_VISIBLE_DEVICES)"),
        (PREALLOCATE, "false"),
    ];
    assert_eq!(admitted.env(), expected.into());
    assert_eq!(
        admitted.pod["spec"]["containers"][0]["env"][1]["name"],
        "CUDA_VISIBLE_DEVICES"
    );
    for text in [&admitted.warnings, admitted.annotation("decision")] {
        assert!(
            text.contains(&format!(
                "CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES, {NEW}"
            )),
            "{text}"
        );
    }
    assert!(!format!("{}{}", admitted.pod, admitted.warnings).contains("hunter2"));
}

#[test]
fn a_fraction_from_a_config_map_decides_the_name() {
    let cluster = Cluster {
        config_maps: json!({"settings": {"data": {NEW: "0.5"}}}),
        ..measured(6000)
    };
    let admitted = cluster.admit(&pod(
        json!({}),
        json!({"envFrom": [{"configMapRef": {"name": "settings"}}]}),
    ));
    assert_eq!((admitted.env()[NEW], admitted.env()[OLD]), ("0.89", ""));
}

#[test]
fn a_fraction_in_the_command_is_allowed_for() {
    let admitted = measured(6000).admit(&pod(
        json!({}),
        json!({"command": ["sh", "-c", format!("{OLD}=0.5 train")]}),
    ));
    assert_eq!(
        (admitted.resource(), admitted.env()[NEW]),
        ("nvidia.com/mig-2g.20gb", "")
    );
    assert!(
        admitted
            .warnings
            .contains(&format!("its command sets {OLD}"))
    );
}

#[test]
fn other_frameworks_get_no_jax_variables() {
    for framework in ["pytorch", "vllm", "sglang", "none"] {
        let admitted = measured(6000).admit(&annotated(json!({"migfit.io/framework": framework})));
        assert_eq!(
            admitted.env(),
            [("CUDA_VISIBLE_DEVICES", "0")].into(),
            "{framework}"
        );
    }
}

#[test]
fn paddle_gets_its_own_variables_alone() {
    let admitted = measured(6000).admit(&annotated(json!({"migfit.io/framework": "paddle"})));
    let expected = [
        ("CUDA_VISIBLE_DEVICES", "0"),
        ("FLAGS_allocator_strategy", "auto_growth"),
        ("FLAGS_gpu_memory_limit_mb", "8704"),
    ];
    assert_eq!(admitted.env(), expected.into());
}

#[test]
fn openpi_sees_one_gpu_and_is_never_sliced_when_it_shards() {
    let train = |flag: &str| {
        let container =
            json!({"image": "lab/openpi:1", "args": ["scripts/train.py", "towel_lora", flag]});
        pod(
            json!({}),
            merged(container, env(&[("NVIDIA_VISIBLE_DEVICES", "all")])),
        )
    };
    let alone = fresh().admit(&train("--fsdp-devices=1"));
    assert_eq!(
        (
            alone.env()["CUDA_VISIBLE_DEVICES"],
            alone.env().get("NVIDIA_VISIBLE_DEVICES")
        ),
        ("0", None)
    );
    assert!(alone.annotation("decision").contains("more than 22.5 GB"));
    let sharded = measured(6000).admit(&train("--fsdp-devices=2"));
    assert_eq!(sharded.resource(), GPU);
    assert!(sharded.warnings.contains("ask for 2 GPUs"));
}

#[test]
fn a_compilation_cache_is_mounted_only_where_it_cannot_hold_the_pod_up() {
    let with_claim = |status: Value| {
        let mut cluster = Cluster {
            jax_cache: json!({"metadata": {"name": "c"}, "status": status}),
            ..measured(6000)
        };
        cluster.namespace["metadata"]["annotations"] = json!({"migfit.io/jax-cache": "c"});
        cluster
    };
    let usable = with_claim(json!({"phase": "Bound", "accessModes": ["ReadWriteMany"]}));
    let admitted = usable.admit(&plain());
    let mount = &admitted.pod["spec"]["containers"][0]["volumeMounts"][0];
    assert_eq!(
        (&mount["mountPath"], &mount["subPath"]),
        (
            &json!(admitted.env()["JAX_COMPILATION_CACHE_DIR"]),
            &json!("jax-cache-lab")
        )
    );
    assert_eq!(
        admitted.pod["spec"]["volumes"],
        json!([{"name": mount["name"], "persistentVolumeClaim": {"claimName": "c"}}])
    );
    assert!(
        !measured(6000)
            .admit(&admitted.pod)
            .pod
            .to_string()
            .contains("jax-cache"),
        "a copy in another namespace"
    );

    let own = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}]);
    assert_eq!(
        usable
            .admit(&pod(json!({"spec": {"volumes": own}}), json!({})))
            .pod["spec"]["volumes"],
        own
    );
    for unusable in [
        Cluster {
            jax_cache: Value::Null,
            ..usable
        },
        with_claim(json!({"phase": "Pending"})),
        with_claim(json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"]})),
    ] {
        let admitted = unusable.admit(&plain());
        assert_eq!(
            (admitted.resource(), &admitted.pod["spec"]["volumes"]),
            (SMALL, &Value::Null)
        );
        assert!(admitted.warnings.contains("no compilation cache"));
    }
}

#[test]
fn unified_memory_keeps_a_full_card_and_its_own_variables() {
    let own = [("TF_FORCE_UNIFIED_MEMORY", "true"), (NEW, "3.2")];
    let admitted = measured(6000).admit(&pod(
        json!({"metadata": {"annotations": {"migfit.io/memory": "8Gi"}}}),
        env(&own),
    ));
    assert_eq!(
        (admitted.resource(), admitted.env()),
        (
            FULL,
            own.into_iter()
                .chain([("CUDA_VISIBLE_DEVICES", "0")])
                .collect()
        )
    );
}

#[test]
fn a_declared_need_allows_for_the_pools_cap() {
    let declared = json!({"metadata": {"annotations": {"migfit.io/memory": "9Gi"}}});
    let capped = fresh().admit(&pod(
        declared.clone(),
        json!({"command": ["sh", "-c", format!("{OLD}=0.5 train")]}),
    ));
    assert_eq!(capped.resource(), "nvidia.com/mig-2g.20gb");
    assert!(
        fresh()
            .admit(&pod(declared, json!({})))
            .warnings
            .contains("if it runs JAX")
    );
}

#[test]
fn visible_devices_that_cannot_be_dropped_keep_the_pod_off_slices() {
    let cluster = Cluster {
        config_maps: json!({"c": {"data": {"NVIDIA_VISIBLE_DEVICES": "all"}}}),
        ..measured(6000)
    };
    let admitted = cluster.admit(&pod(
        json!({}),
        json!({"envFrom": [{"configMapRef": {"name": "c"}}]}),
    ));
    assert_eq!(admitted.resource(), GPU);
    assert!(
        admitted
            .warnings
            .contains("its envFrom sets NVIDIA_VISIBLE_DEVICES")
    );
}
