//! Reading manifests, and the line and words of each refusal.

use spanmq_api::internal::v1 as plan;

use super::*;

const HEAD: &str = "apiVersion: spanmq.io/v1alpha1\nkind: BrokerNetwork\nmetadata: {name: demo}\n";
const HUB: &str = include_str!("../../../examples/hub-and-spoke.yaml");

/// A manifest with brokers a and b, in which `rest` starts on line 8.
fn manifest(rest: &str) -> String {
    format!("{HEAD}spec:\n  brokers:\n    - name: a\n    - name: b\n{rest}\n")
}

fn summary(bytes: &[u8]) -> Vec<String> {
    let describe = |n: &Network| format!("{} {}", n.id(), n.broker_names().collect::<String>());
    read(bytes).unwrap().iter().map(describe).collect()
}

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, line: u64, cause: &str) {
    let error = read(bytes.as_ref()).unwrap_err();
    assert!(error.message.contains(cause), "wanted {cause:?} in: {error}");
    assert_eq!(error.line, Some(line), "{error}");
    assert!(!error.message.contains(char::is_control), "{error:?}");
}

#[test]
fn a_file_is_read_however_it_was_saved() {
    let crlf = HUB.replace('\n', "\r\n");
    let other = "apiVersion: v1\nkind: ConfigMap\ndata: {80: web, empty: }\n";
    let listed = format!("kind: List\nitems:\n- {}", HUB.replace('\n', "\n  "));
    for bytes in [
        format!("\u{feff}{HUB}").into_bytes(),
        utf16(&crlf, u16::to_le_bytes),
        utf16(HUB, u16::to_be_bytes),
        [b"# caf\xe9\n", crlf.as_bytes()].concat(),
        format!("---\n# nothing\n---\n{other}---\n{HUB}---\n- a list\n...\n").into_bytes(),
        format!("{other}---\n\u{feff}{HUB}").into_bytes(),
        listed.into_bytes(),
    ] {
        assert_eq!(summary(&bytes), ["default/demo abcd"], "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn json_and_what_kubectl_prints_are_read() {
    let json = r#"{"apiVersion": "spanmq.io/v1alpha1", "kind": "BrokerNetwork",
        "metadata": {"name": "n", "namespace": "shop", "creationTimestamp": null, "generation": 2},
        "spec": {"brokers": [{"name": "x"}], "links": null}, "status": {"epoch": 1}}"#;
    assert_eq!(
        summary(format!("{json}\n---\n{HUB}").as_bytes()),
        ["shop/n x", "default/demo abcd"]
    );
}

#[test]
fn values_are_parsed() {
    let text = manifest(
        "    - {name: y, replicas: 5}
  destinations:
    - {match: 'topic://a.>', home: y, slowAfter: 1m30s, maxBytes: 1Ki, whenFull: DropOldest,
       maxDeliveries: 0, deadLetter: 'queue:{name}.dead', ackTimeout: 1h, dedupWindow: 5ms,
       redelivery: {delay: 0s, multiplier: 1.5, maxDelay: 2s}}
  limits: {maxBodyBytes: 1.5Mi}
  template: {pod: {spec: {containers: [{name: broker, resources: {limits: {cpu: '1'}}}]}}}",
    );
    let network = read(text.as_bytes()).unwrap().remove(0);
    let rule = &network.spec().destinations.as_ref().unwrap()[0];
    let settings = plan::Rule {
        pattern: "topic:a.>".into(),
        home: None,
        homes: Vec::new(),
        partitions: None,
        slow_after_ms: Some(90_000),
        retain: None,
        keep_last: None,
        max_bytes: Some(1024),
        when_full: Some(plan::WhenFull::DropOldest.into()),
        max_deliveries: Some(0),
        dead_letter: Some("queue:{name}.dead".into()),
        redelivery_delay_ms: Some(0),
        redelivery_multiplier: Some(1.5),
        redelivery_max_delay_ms: Some(2_000),
        ack_timeout_ms: Some(3_600_000),
        dedup_window_ms: Some(5),
        drops_expired: None,
        delete_unused_after_ms: None,
    };
    assert_eq!((rule.home.as_deref(), &network.rules()[0]), (Some("y"), &settings));
    assert_eq!(network.max_body_bytes, 3 << 19);
}

#[test]
fn a_bad_field_is_refused_by_name_with_its_line() {
    let long = format!("    - name: {}", "x".repeat(41));
    for (rest, line, cause) in [
        ("  linx:\n    - {from: a, to: b}", 8, "unknown field `linx`"),
        ("    - name: c\n      replica: 1", 9, "spec.brokers[2].replica: unknown field"),
        ("    - name: a", 8, "broker \"a\" is listed twice"),
        ("    - name: C", 8, "\"C\" is not a DNS label"),
        ("    - name: \"\\e[2J\"", 8, "\\u{1b}[2J"),
        ("  \"\\e[2J\": 1", 8, "\\u{1b}[2J"),
        ("    - c", 8, "expected a broker, such as {name: a}"),
        ("    - {}", 8, "missing field `name`"),
        (&long, 8, "45 characters together"),
        ("    - {name: c, replicas: 2}", 8, "replicas must be 1, 3 or 5, not 2"),
        ("    - {name: c, replicas: 0}", 8, "replicas must be 1, 3 or 5, not 0"),
        ("  links:\n    - from: a\n      to: x", 10, "spec.links[0].to: unknown broker \"x\""),
        ("  links:\n    - {from: a, to: b}\n    - {from: b, to: b}", 10, "\"b\" cannot link to it"),
        ("  links:\n    - {from: a, to: b}\n    - {from: a, to: b}", 10, "listed twice"),
        ("  links: [{from: a, to: b, cost: 0}]", 8, "0 is not from 1"),
        ("  links: [{from: a, to: b, cost: -1}]", 8, "spec.links[0].cost"),
        ("  links: []", 7, "broker \"b\" is unreachable"),
        ("    - name: c\n  links: [{from: b, to: c}]", 6, "broker \"a\" is unreachable"),
        ("  defaultHome: x", 8, "unknown broker \"x\""),
        ("  destinations:\n    - match: topic:>.a", 9, "can only be the last word"),
        ("  destinations:\n    - {match: 'topic:a', home: x}", 9, "unknown broker \"x\""),
        ("  destinations:\n    - {match: 'topic:a', slowAfter: soon}", 9, "not a duration"),
        ("  destinations: [{match: 'queue:a', keepLast: true}]", 8, "this is for topics"),
        ("  destinations: [{match: 'topic:a', retain: {}}]", 8, "needs maxAge, maxBytes or both"),
        ("  destinations: [{match: 'topic:a', retain: 7d}]", 8, "such as {maxAge: 7d}"),
        ("  destinations: [{match: 'topic:a', retain: {maxAge: 0s}}]", 8, "not a duration"),
        ("  destinations: [{match: 'queue:a', maxBytes: 0}]", 8, "maxBytes: 0 is less than a byte"),
        ("  destinations: [{match: 'queue:a', whenFull: block}]", 8, "`Block`, `Refuse`"),
        ("  destinations: [{match: 'queue:a', maxDeliveries: -1}]", 8, "expected a count"),
        ("  destinations: [{match: 'queue:a', deadLetter: dlq}]", 8, "must start with"),
        ("  destinations: [{match: 'queue:a', deadLetter: 'queue:{Name}'}]", 8, "braces"),
        ("  destinations: [{match: 'queue:a', ackTimeout: 0s}]", 8, "from 1ms to 7days"),
        ("  destinations: [{match: 'queue:a', dedupWindow: 8d}]", 8, "from 1ms to 7days"),
        ("  destinations: [{match: 'queue:a', redelivery: {multiplier: 0.5}}]", 8, "from 1 to"),
        ("  destinations: [{match: 'queue:a', redelivery: {delay: 2s, maxDelay: 1s}}]", 8, "2s to"),
        ("      storeAndForward: {maxBytes: 1Gi}", 8, "missing field `enabled`"),
        ("      storeAndForward: {enabled: true, maxBytes: 1m}", 8, "less than a byte"),
        ("  destinations: [{match: 'topic:>', deadLetter: 'queue:{name}'}]", 8, "a fixed part"),
        ("  access:\n    rules:\n      - {serviceAccount: web}", 10, "not NAMESPACE/NAME"),
        ("  access: {rules: [{serviceAccount: '*/*'}]}", 8, "not NAMESPACE/NAME"),
        ("  access: {rules: [{serviceAccount: a/b, consume: [q]}]}", 8, "consume[0]: bad pattern"),
        ("  access: {rules: [{serviceAccount: a/b, read: []}]}", 8, "unknown field `read`"),
        ("  access: {origins: ['https://a.com', '*']}", 8, "origins[1]: \"*\" is not an origin"),
        ("  limits: {maxBodyBytes: 65Mi}", 8, "65Mi is not from 1 byte to 64Mi"),
        ("  limits: {maxBodyBytes: 3MB}", 8, "\"3MB\" is not a quantity"),
        ("  limits: {maxBodyBytes: 3m}", 8, "3m is not from 1 byte"),
        ("  template: {resources: {limits: {memory: 64Mi}}}", 8, "at least 100Mi"),
        (
            "  limits: {maxBodyBytes: 32Mi}\n  template: {resources: {limits: {memory: 256Mi}}}",
            9,
            "at least 448Mi",
        ),
        ("  access: {rules: [{serviceAccount: a/b, limits: {connections: 0}}]}", 8, "above zero"),
        (
            "  access: {rules: [{serviceAccount: a/b, limits: {storedBytes: 1GB}}]}",
            8,
            "not a quantity",
        ),
        (
            "  access: {rules: [{serviceAccount: a/b, limits: {rate: 1}}]}",
            8,
            "unknown field `rate`",
        ),
        ("  template: {storage: {size: 10}}", 8, "less than 1Mi"),
        ("  template:\n    pod:\n      spec:\n        nodeSelecter: {}", 11, "`nodeSelecter`"),
        ("  template:\n    pod: {spec: {tolerations: 1}}", 9, "pod.spec.tolerations"),
        ("sepc: {}", 8, "unknown field `sepc`"),
        ("  brokers: []", 8, "duplicate"),
        ("  links: [", 8, "bad YAML"),
    ] {
        let text = manifest(rest);
        assert_refused(&text, line, cause);
        let saved_on_windows = format!("kind: Other\n---\n{text}").replace('\n', "\r\n");
        assert_refused(utf16(&saved_on_windows, u16::to_le_bytes), line + 2, cause);
    }
}

#[test]
fn a_bad_head_is_refused_with_its_line() {
    let good = manifest("");
    assert_refused(good.replace("v1alpha1", "v1"), 1, "expected spanmq.io/v1alpha1");
    assert_refused(good.replace("BrokerNetwork", "Network"), 2, "expected BrokerNetwork");
    assert_refused(good.replace("{name: demo}", "{}"), 3, "needs a name");
    assert_refused(good.replace("demo", "1st"), 3, "must start with a letter");
    assert_refused(good.replace("demo", "demo, namspace: x"), 3, "unknown field `namspace`");
    assert_refused(format!("{HEAD}spec: {{brokers: []}}"), 4, "at least one broker");
    assert_refused(HEAD, 1, "expected a mapping with `brokers`");
    assert_refused(format!("{good}---\n{good}"), 12, "in this file twice");
}

#[test]
fn a_file_that_is_no_manifest_is_refused() {
    let deep = "[".repeat(100_000);
    for (bytes, cause) in [
        (&b""[..], "no document has"),
        (b"kind: ConfigMap", "no document has"),
        (b"k\0i\0n\0d\0", "save it as UTF-8"),
        (deep.as_bytes(), "bad YAML"),
        (&vec![b' '; MAX_FILE_BYTES + 1], "larger than 16 MiB"),
    ] {
        let error = read(bytes).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

#[test]
fn a_faulty_spec_admits_nobody_whom_it_does_not_name() {
    let admitted = |access: serde_json::Value| {
        let spec = serde_json::json!({"brokers": "faulty", "access": access});
        let grants =
            AccessPolicy::read("n", "demo", &spec).planned(Vec::new(), Default::default()).grants;
        grants.into_iter().map(|grant| grant.service_account).collect::<Vec<_>>()
    };
    let rule =
        |account, pattern| serde_json::json!({"serviceAccount": account, "publish": [pattern]});
    let rules = [rule("a/bad", "queue:a*"), rule("a/good", "queue:a")];
    let admin = "n/demo-spanmq-admin";
    assert_eq!(admitted(serde_json::json!({"rules": rules})), [admin, "n/*", "a/good"]);
    assert_eq!(admitted(serde_json::json!({"allowOwnNamespace": "no"})), [admin]);
    assert_eq!(admitted(serde_json::Value::Null), [admin, "n/*"]);
}

#[test]
fn a_faulty_rule_for_a_user_is_named_and_left_out() {
    use serde_json::json;
    let secret = json!({"name": "mq", "key": "password"});
    // As the API server stores them.
    let good = json!({"serviceAccount": "", "user": "billing", "passwordSecretRef": secret});
    let other = json!({"serviceAccount": "a/b", "user": ""});
    for (rule, cause) in [
        (json!({"admin": true}), ": a rule needs `serviceAccount` or `user`"),
        (json!({"user": "u"}), ".user: a user needs `passwordSecretRef`"),
        (json!({"user": "u", "serviceAccount": "a/c"}), ".user: a rule has `serviceAccount` or"),
        (json!({"serviceAccount": "user:billing"}), ".serviceAccount: \"user:billing\" is not"),
        (json!({"serviceAccount": "a/c", "passwordSecretRef": secret}), ".passwordSecretRef: only"),
        (json!({"user": "a/c", "passwordSecretRef": secret}), ".user: \"a/c\" must start with"),
        (json!({"serviceAccount": "*/shop/web"}), ".serviceAccount: \"*/shop/web\" is not"),
        (json!({"serviceAccount": "a/b/c/d"}), ".serviceAccount: \"a/b/c/d\" is not"),
        (json!({"serviceAccount": "a/c", "sites": ["us"]}), ".sites: only a `user` has"),
        (
            json!({"user": "u", "passwordSecretRef": secret, "sites": ["us", "*"]}),
            ".sites[1]: \"*\" cannot be",
        ),
        (good.clone(), ".user: \"billing\" has a rule already"),
        (
            json!({"user": "u", "passwordSecretRef": {"name": "other/mq", "key": "k"}}),
            ".passwordSecretRef.name: \"other/mq\" cannot be",
        ),
        (
            json!({"user": "u", "passwordSecretRef": {"name": "mq", "key": ""}}),
            ".passwordSecretRef.key: \"\" cannot be",
        ),
    ] {
        let spec = json!({"access": {"allowOwnNamespace": false, "rules": [good, rule, other]}});
        let policy = AccessPolicy::read("n", "demo", &spec);
        let problem = policy.problem.as_ref().unwrap().to_string();
        assert!(problem.starts_with(&format!("spec.access.rules[1]{cause}")), "{problem}");
        assert_eq!(Vec::from_iter(policy.users.keys()), ["billing"]);
        let grants = policy.planned(Vec::new(), Default::default()).grants;
        let accounts = Vec::from_iter(grants.iter().map(|it| &it.service_account));
        assert_eq!(accounts, ["n/demo-spanmq-admin", "user:billing", "a/b"]);
    }
}

#[test]
fn a_site_gets_its_own_namespaces_and_hashes_and_is_no_namespace_of_the_first_cluster() {
    use serde_json::json;
    let rule = |account| json!({"serviceAccount": account, "publish": ["queue:q"]});
    let secret = json!({"name": "mq", "key": "password"});
    let user = |name, sites| json!({"user": name, "passwordSecretRef": secret, "sites": sites});
    let accounts = ["bank/app", "us/shop/*", "eu/web/a", "us/local/default", "*/local/default"];
    let mut rules = accounts.map(rule).to_vec();
    rules.extend([user("till", json!(["eu", "us"])), user("billing", json!([]))]);
    let policy = AccessPolicy::read("n", "demo", &json!({"access": {"rules": rules}}));
    assert_eq!(policy.problem, None);
    assert_eq!(Vec::from_iter(policy.namespaces()), ["n", "n", "bank"]);

    let there = AccessPolicy::read("n", "demo", &json!({"access": policy.spec_for("us")}));
    assert_eq!((&there.problem, there.users.len()), (&None, 0));
    assert_eq!(Vec::from_iter(there.namespaces()), ["n", "shop"]);

    let mut planned = policy.planned(vec![Default::default()], "digest".into());
    planned.passwords =
        ["user:till", "user:billing"].map(|it| (it.into(), Default::default())).into();
    let copy = planned.for_site("us");
    assert_eq!(Vec::from_iter(copy.passwords.keys()), ["user:till"]);
    assert!(copy.keys.is_empty() && copy.metrics_token_sha256.is_empty());
    assert!(planned.for_site("asia").passwords.is_empty());
}

#[test]
fn partitions_and_homes_that_make_no_sense_are_refused() {
    for (rule, cause) in [
        ("match: 'topic:t', partitions: 2", "only a queue"),
        ("match: 'queue:q', partitions: 0", "from 1 to 64 partitions, not 0"),
        ("match: 'queue:q', partitions: 65", "from 1 to 64 partitions, not 65"),
        ("match: 'queue:q', homes: []", "from 1 to 64 homes, not 0"),
        ("match: 'queue:q', homes: [a, x]", "unknown broker \"x\""),
        ("match: 'queue:q', home: a, homes: [b]", "either home or homes"),
        ("match: 'queue:q?partition=0/2', home: a", "options"),
    ] {
        assert_refused(manifest(&format!("  destinations: [{{{rule}}}]")), 8, cause);
    }
}

#[test]
fn a_bad_site_or_address_is_refused_with_its_fix() {
    let exposed = |expose: &str| format!("      expose: {expose}");
    let hosted = |host: &str| exposed(&format!("{{host: '{host}'}}"));
    let sites = |rest: &str| format!("      expose: {{}}\n    - {{name: c, site: us}}\n{rest}");
    let node_port = |host| format!("{{type: NodePort, host: {host}, port: 30400}}");
    for (rest, line, cause) in [
        ("      site: US".into(), 8, "brokers[1].site: \"US\" is not a DNS label"),
        ("      site: ''".into(), 8, "\"\" is not a DNS label"),
        ("      site: us".into(), 8, "no broker is exposed: give \"a\" an `expose`"),
        (exposed("{type: NodePort}"), 8, "set `host`"),
        (exposed("{type: ClusterIP}"), 8, "set `host`"),
        (exposed("{port: 0}"), 8, "0 is not from 1 to 65535"),
        (exposed("{type: NodePort, host: n, port: 7400}"), 8, "use one from 30000 to 32767"),
        (hosted("*.example.com"), 8, "is a wildcard"),
        (hosted("a.demo.spanmq.internal"), 8, "spanmq keeps for itself"),
        (hosted("mq.example.com:7400"), 8, "the port goes in `port`"),
        (hosted("0.0.0.0"), 8, "no address that others can dial"),
        (hosted("10.0.0.256"), 8, "neither an IP address nor a DNS name"),
        (hosted("A.Demo.Spanmq.Internal"), 8, "neither an IP address nor a DNS name"),
        (hosted(""), 8, "neither an IP address nor a DNS name"),
        (
            hosted("::1") + "\n    - {name: c, expose: {host: '::1'}}",
            9,
            "\"b\" has the address [::1]:7400",
        ),
        (
            format!("{}\n    - {{name: c, expose: {}}}", exposed(&node_port("m")), node_port("n")),
            9,
            "the node port 30400",
        ),
        (
            sites("    - {name: d, site: us, expose: {}}\n  certificates: {caSecretName: ca}"),
            10,
            "a site may not choose a name",
        ),
        (sites("  links: [{from: b, to: c}]"), 10, "turn the link round, to {from: c, to: b}"),
        (
            sites("  links: [{from: c, to: a}]"),
            10,
            "in site \"us\" cannot dial \"a\" in the first cluster, which is not exposed: give it",
        ),
        (
            sites("  links: [{from: a, to: b}]"),
            9,
            "it is in site \"us\", so add a link such as {from: c, to: b}",
        ),
        (
            sites(
                "    - {name: d, expose: {}}\n  links: [{from: a, to: b}, {from: c, to: b}, {from: c, to: d}]",
            ),
            10,
            "\"d\" reaches \"b\" only through a site that is a leaf",
        ),
    ] {
        assert_refused(manifest(&rest), line, cause);
    }
    let only_sites = format!("{HEAD}spec:\n  brokers: [{{name: a, site: us}}]");
    assert_refused(only_sites, 5, "needs one in the first cluster");
    let example = read(include_bytes!("../../../examples/sites.yaml")).unwrap().remove(0);
    assert_eq!(Vec::from_iter(example.sites().keys()), ["shop17", "us"]);
}

#[test]
fn without_its_sites_a_network_keeps_their_links_and_its_home() {
    let network =
        read(include_bytes!("../../../examples/sites.yaml")).unwrap().remove(0).without_sites();
    let links = Vec::from_iter(network.links().iter().map(|it| (&*it.from.name, &*it.to.name)));
    assert_eq!(links, [("east", "hub"), ("till", "hub")]);
    assert_eq!(
        (network.spec().default_home.as_deref(), network.local_brokers().count()),
        (Some("hub"), 3)
    );
}
