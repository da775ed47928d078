//! The files that hold the CRDs must be what the types generate. `make crds` rewrites them.

use std::{env, fs, path::Path};

use spanmq_operator::crd;

const HEADER: &str = "# Generated from the operator's types by `make crds`. Do not edit.\n";

#[test]
fn the_crd_files_are_current() {
    let definitions = [crd::broker_network(), crd::destination()];
    let [networks, destinations] = definitions.map(|it| serde_saphyr::to_string(&it).unwrap());
    let templated = format!(
        "{{{{- if .Values.crds.install }}}}\n{HEADER}{networks}---\n{destinations}{{{{- end }}}}\n"
    );
    for (file, wanted) in [
        ("crds/brokernetworks.yaml", format!("{HEADER}{networks}")),
        ("crds/destinations.yaml", format!("{HEADER}{destinations}")),
        ("charts/spanmq/templates/crd.yaml", templated),
    ] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file);
        if env::var_os("SPANMQ_WRITE_CRDS").is_some() {
            fs::write(&path, &wanted).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == wanted, "{file} is stale: run `make crds`");
    }
}
