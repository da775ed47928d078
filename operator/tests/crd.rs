//! The files that hold the CRD must be what the types generate. `make crds` rewrites them.

use std::{env, fs, path::Path};

use spanmq_operator::crd;

const HEADER: &str = "# Generated from the operator's types by `make crds`. Do not edit.\n";

#[test]
fn the_crd_files_are_current() {
    let yaml = serde_saphyr::to_string(&crd::definition()).unwrap();
    let plain = format!("{HEADER}{yaml}");
    let templated = format!("{{{{- if .Values.crds.install }}}}\n{plain}{{{{- end }}}}\n");
    for (file, wanted) in
        [("crds/brokernetworks.yaml", plain), ("charts/spanmq/templates/crd.yaml", templated)]
    {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file);
        if env::var_os("SPANMQ_WRITE_CRDS").is_some() {
            fs::write(&path, &wanted).unwrap();
        }
        assert!(fs::read_to_string(path).unwrap() == wanted, "{file} is stale: run `make crds`");
    }
}
