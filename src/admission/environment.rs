//! The variables that a container is given: its framework's, the probe's, the cache's and the device's.

use super::choice::{Choice, Grant};
use super::jax_cache::{self, CacheMount};
use super::subject::Subject;
use super::treatment::{Treatment, has_moving_tag};
use crate::api::admitted::Setup;
use crate::api::names::{
    self, CUDA_VISIBLE_DEVICES, Mode, NVIDIA_VISIBLE_DEVICES, PROBE_FOLDER, PYTHONPATH,
};
use crate::cluster::offers::{Offers, Pick, SAME_SIZE};
use crate::cluster::pods;
use crate::frameworks::{
    self, AssignedDevice, COMPILATION_CACHE, EnvSettings, Framework, LaunchContext, Program,
};
use crate::sizing::{self, Evidence};
use crate::units::Mib;

#[derive(Default)]
pub struct Environment {
    pub settings: EnvSettings,
    pub cache: Option<CacheMount>,
    pub setup: Setup,
}

pub fn environment(
    subject: &Subject,
    choice: &Choice,
    mode: Mode,
    offers: &Offers,
    cache: Result<Option<CacheMount>, String>,
) -> Environment {
    let Subject {
        program,
        history,
        framework,
        ..
    } = subject;
    let grant = choice.grant.within(mode);
    let mut environment = Environment::default();
    if *grant == Grant::NoGpu {
        // CUDA images ask for all GPUs, and NVIDIA's runtime would oblige a container that has been given none.
        environment.settings.set(NVIDIA_VISIBLE_DEVICES, "void");
        return environment;
    }
    let path = if mode >= Mode::Measure {
        python_path(subject, offers)
    } else {
        PythonPath::Leave
    };
    let need = sizing::need(
        &history.runs,
        &history.limits.query(subject.inputs.size, 1.0, false),
    );
    let is_probed = matches!(path, PythonPath::Extend(_) | PythonPath::Replace);
    let situation = LaunchContext {
        program,
        learned: &history.learned,
        size: subject.inputs.size,
        gpus: pods::container_gpus(subject.container).values().sum(),
        host_memory_limit: pods::memory_limit(subject.container),
        largest: offers.full_card(None).map(|pick| pick.memory),
        device: device(subject, grant, offers, is_probed, need.floor),
        is_measured: matches!(need.evidence, Evidence::Peak { .. }),
    };
    let settings = &mut environment.settings;
    *settings = frameworks::settings(*framework, situation);
    if mode == Mode::Observe {
        settings.set.clear();
    }
    match path {
        PythonPath::Leave => {}
        PythonPath::Extend(rest) => settings.extend(PYTHONPATH, PROBE_FOLDER, ':', rest),
        PythonPath::Replace => {
            settings.set(PYTHONPATH, PROBE_FOLDER);
            settings
                .warn("the probe hides any PYTHONPATH of the image's: if it has one, set it in the pod too");
        }
        PythonPath::Cannot(why) => settings.warn(format!("{} has no effect: {why}", names::PROBE)),
    }
    if mode == Mode::Enforce
        && framework.is_some_and(Framework::is_jax)
        && program.value(COMPILATION_CACHE).is_none()
    {
        environment.cache = cache.inspect_err(|why| settings.warn(why)).ok().flatten();
        environment
            .cache
            .iter()
            .for_each(|_| settings.set(COMPILATION_CACHE, jax_cache::FOLDER));
    }
    if *grant != Grant::Unchanged {
        // An index, because a MIG UUID crashes vLLM.
        settings.set(CUDA_VISIBLE_DEVICES, "0");
    }
    environment.setup = Setup {
        image: subject.origin.image.clone(),
        launch: subject.origin.launch.clone(),
        framework: framework.filter(|_| subject.treatment != Treatment::NeedsNoGpu),
        fraction: frameworks::given_fraction(settings),
        device: situation.device.map(|device| device.memory),
        is_shrunk: matches!(grant, Grant::Sized { pick, .. } | Grant::Held(pick) if !offers.has_none_above(pick.memory)),
        is_server: subject.is_server,
        hides_python_path: program.value(PYTHONPATH).is_some() || path == PythonPath::Replace,
    };
    environment
}

fn device(
    subject: &Subject,
    grant: &Grant,
    offers: &Offers,
    is_probed: bool,
    floor: Option<Mib>,
) -> Option<AssignedDevice> {
    let pick = match grant {
        Grant::AsNamed(memory) => Pick {
            resource: subject.asked.clone(),
            memory: (*memory)?,
        },
        other => other.pick()?.clone(),
    };
    let learned = &subject.history.learned;
    let is_slice = pick.resource.profile().is_some();
    // A pool that grows wastes room, which a device that has been too small, or fits only the live peak, lacks.
    let wants_one_pool = match grant {
        _ if floor >= Some(pick.memory.times(SAME_SIZE)) => true,
        Grant::Sized { .. } | Grant::Held(_) => {
            learned.jax_pool.is_some()
                || subject.inputs.memory.is_some() && subject.inputs.probe == Some(true)
        }
        _ => learned.jax_pool.is_some() && learned.probe_reports && is_probed,
    };
    Some(AssignedDevice {
        memory: pick.memory,
        is_slice,
        is_capability_7: offers.may_be_capability_7(&pick),
        may_preallocate: wants_one_pool && (is_slice || offers.all_are_served()),
        spill_for: if let Grant::Spill { need, .. } = grant {
            Some(*need)
        } else {
            None
        },
    })
}

#[derive(Clone, Copy, PartialEq)]
enum PythonPath<'a> {
    Leave,
    Extend(&'a str),
    Replace,
    Cannot(&'static str),
}

/// A pod's PYTHONPATH replaces the image's, so unasked the probe is on only where that value is known.
fn python_path<'a>(subject: &'a Subject, offers: &Offers) -> PythonPath<'a> {
    let Subject {
        container,
        program,
        inputs,
        framework,
        treatment,
        ..
    } = subject;
    let is_of_use = framework
        .is_none_or(|framework| framework != Framework::None && !framework.always_reserves())
        && !matches!(
            treatment,
            Treatment::Keep(_) | Treatment::FullCard(_) | Treatment::NeedsNoGpu
        );
    let is_asked = inputs.probe == Some(true);
    let cannot = |why| {
        if is_asked {
            PythonPath::Cannot(why)
        } else {
            PythonPath::Leave
        }
    };
    let is_literal = container
        .env
        .iter()
        .flatten()
        .any(|variable| variable.name == PYTHONPATH && variable.value_from.is_none());
    let learned = subject
        .history
        .learned
        .python_path
        .as_ref()
        .filter(|_| is_asked || !has_moving_tag(&program.image));
    match program.env.get(PYTHONPATH).or(learned) {
        _ if !inputs.probe.unwrap_or(is_of_use) => PythonPath::Leave,
        _ if !offers.any_is_served() => {
            cannot("migfit's device plugin serves no node that it may use")
        }
        // The kubelet would expand a $ in a value that is written into the pod.
        Some(path) if path == Program::HIDDEN || !is_literal && path.contains('$') => {
            cannot("its PYTHONPATH cannot be extended")
        }
        Some(path) => PythonPath::Extend(path),
        None if is_asked => PythonPath::Replace,
        None => PythonPath::Leave,
    }
}
