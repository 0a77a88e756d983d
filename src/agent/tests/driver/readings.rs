//! What is read from the cards and drivers that differ from the rest.

use serde_json::Value;

use super::machine::{Job, control, on_driver};
use crate::device::catalog;
use crate::nvml::{Driver, Meter, NvmlCard};
use crate::units::Mib;

fn first_card() -> NvmlCard {
    Driver::load().unwrap().read_card(0).unwrap()
}

fn meter(card: &NvmlCard) -> &Meter {
    card.meter(&card.devices[0]).unwrap()
}

#[test]
fn an_a30_holds_four_slices_whatever_its_driver_counts() {
    on_driver("580.65.06", "a30:mig", async {
        for start in 0..4 {
            control(&format!("carve 0 1g.6gb {start} --compute 0"));
        }
        let card = first_card();
        assert_eq!(card.devices.len(), 4);
        for profile in catalog::model("a30").unwrap().profiles {
            assert_eq!(card.model.profile(&profile.name), Some(&profile));
        }
    });
}

#[test]
fn of_two_equal_compute_profiles_the_first_is_taken() {
    on_driver("580.65.06", "b200:mig", async {
        let driver = Driver::load().unwrap();
        driver.create(0, &"7g.180gb@0".parse().unwrap()).unwrap();
        let world: Value = serde_json::from_str(&control("show")).unwrap();
        assert_eq!(
            world["cards"][0]["instances"][0]["compute"]["profile_id"],
            4
        );
    });
}

#[test]
fn a_slice_has_the_sms_of_its_compute_instance() {
    on_driver("580.65.06", "h100-80gb:mig", async {
        control("carve 0 1g.20gb 0 --compute 0");
        control("carve 0 1g.20gb 2 --compute 7");
        let counts: Vec<_> = first_card().devices.iter().map(|it| it.sm_count).collect();
        assert_eq!(counts, [Some(16), Some(26)]);
    });
}

#[test]
fn a_whole_card_is_as_large_as_cuda_finds_it() {
    on_driver("580.65.06", "h100-80gb", async {
        let card = first_card();
        assert_eq!([card.model.memory, card.devices[0].memory], [Mib(81101); 2]);
    });
}

#[test]
fn the_longer_process_records_of_the_first_535_drivers_are_read() {
    on_driver("535.54.03", "a100-80gb", async {
        let card = first_card();
        let jobs = [(); 3].map(|()| Job::start(&card.uuid, "0.25"));
        let expected = jobs.each_ref().map(|job| (job.0.id(), Mib(20480 + 442)));
        assert_eq!(meter(&card).processes().unwrap(), expected.into());
    });
}

#[test]
fn on_a_gh200_the_pages_of_an_ended_process_do_not_count() {
    on_driver("580.65.06", "gh200", async {
        let card = first_card();
        drop(Job::start(&card.uuid, "0.9"));
        let job = Job::start(&card.uuid, "0.1");
        let own = meter(&card).processes().unwrap()[&job.0.id()];
        assert_eq!(meter(&card).used().unwrap(), own);
    });
}

#[test]
fn a_gb10_has_the_memory_of_its_host() {
    on_driver("580.65.06", "gb10", async {
        let card = first_card();
        let _job = Job::start(&card.uuid, "0.25");
        assert_eq!(meter(&card).used().unwrap(), Mib(30720 + 442));
        assert!(card.model.memory > Mib(256), "{}", card.model.memory);
    });
}
