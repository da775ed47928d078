//! `spanmq import config`. The tests of `import messages` need ActiveMQ, and are in `tests/jms`.

use std::fs;

use tempfile::TempDir;

use crate::harness::{Exit, command, in_time};

const HUB: &str = r#"<?xml version="1.0" encoding="UTF-8"?>
<beans xmlns="http://www.springframework.org/schema/beans" xmlns:amq="http://activemq.apache.org/schema/core">
  <bean class="org.springframework.beans.factory.config.PropertyPlaceholderConfigurer">
    <property name="locations"><list><value>file:${activemq.conf}/site.properties</value></list></property>
  </bean>
  <amq:broker brokerName="${name}" useJmx="true">
    <amq:destinationPolicy><amq:policyMap><amq:policyEntries>
      <amq:policyEntry queue=">" memoryLimit="${limit:64 mb}">
        <amq:deadLetterStrategy><amq:individualDeadLetterStrategy queuePrefix="DLQ." processExpired="false"/></amq:deadLetterStrategy>
      </amq:policyEntry>
      <amq:policyEntry queue="café.>" producerFlowControl="false" memoryLimit="1gb"
        queuePrefetch="1"/>
    </amq:policyEntries></amq:policyMap></amq:destinationPolicy>
    <amq:networkConnectors>
      <amq:networkConnector uri="static:(tcp://shop.example:61616)" userName="hub" password="s3cret"/>
    </amq:networkConnectors>
    <amq:plugins>
      <amq:simpleAuthenticationPlugin><amq:users><amq:authenticationUser username="a" password="${password}"/></amq:users></amq:simpleAuthenticationPlugin>
    </amq:plugins>
    <amq:systemUsage><amq:systemUsage sendFailIfNoSpace="true">
      <amq:storeUsage><amq:storeUsage limit="20 GB"/></amq:storeUsage>
    </amq:systemUsage></amq:systemUsage>
    <amq:transportConnectors><amq:transportConnector uri="tcp://0.0.0.0:61616"/></amq:transportConnectors>
  </amq:broker>
</beans>
"#;

/// A file whose second line has these connectors.
fn broker(name: &str, listens: &str, dials: &[&str]) -> String {
    let connector = |uri| format!(r#"<networkConnector uri="{uri}" duplex="true"/>"#);
    format!(
        "<broker xmlns=\"http://activemq.apache.org/schema/core\" brokerName=\"{name}\">\n\
         <networkConnectors>{}</networkConnectors>\n\
         <transportConnectors><transportConnector {listens}/></transportConnectors></broker>",
        String::from_iter(dials.iter().map(connector))
    )
}

const USUAL: &str = r#"uri="tcp://0.0.0.0:61616""#;

/// Imports those of the files that are XML.
async fn import(files: &[(&str, impl AsRef<[u8]>)], flags: &[&str]) -> Exit {
    let folder = TempDir::new().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    let mut run = command();
    run.current_dir(&folder).args(["import", "config"]).args(flags);
    run.args(files.iter().map(|it| it.0).filter(|name| name.ends_with(".xml")));
    let ended = in_time("the import", run.output()).await.unwrap();
    let [stdout, stderr] = [ended.stdout, ended.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(!stdout.contains("s3cret") && !stderr.contains("s3cret"), "{stdout}{stderr}");
    Exit { code: ended.status.code(), stdout, stderr }
}

/// The items of one of the manifest's lists, without quotes.
fn list(exit: &Exit, key: &str) -> Vec<String> {
    assert_eq!(exit.code, Some(0), "{}", exit.stderr);
    let lines = exit.stdout.lines().skip_while(|line| *line != format!("  {key}:")).skip(1);
    lines.map_while(|line| line.strip_prefix("    - ")).map(|it| it.replace('"', "")).collect()
}

#[track_caller]
fn assert_notes(exit: &Exit, starts: &[&str]) {
    for start in starts {
        assert!(exit.stderr.lines().any(|it| it.starts_with(start)), "{start}\n{}", exit.stderr);
    }
}

#[tokio::test]
async fn brokers_links_and_policies_are_carried_and_the_rest_is_named() {
    let dials =
        ["static:(tcp://me:s3cret@main-hub:61616)", "static:(ssl://main-hub:61617?p=s3cret)"];
    let shop = broker("shop", USUAL, &dials);
    let values = "# é\r\nname = Main_\\\r\n  Hub\r\npassword=s3cret";
    let files = [("hub.xml", HUB), ("shop.xml", &shop), ("site.properties", values)];
    let exit = import(&files, &[]).await;
    let brokers = ["{name: main-hub, template: {storage: {size: 20Gi}}}", "{name: shop}"];
    assert_eq!(list(&exit, "brokers"), brokers);
    assert_eq!(list(&exit, "links"), ["{from: main-hub, to: shop}"]);
    let plain =
        "maxBytes: 1Pi, whenFull: Block, whenExpired: DeadLetter, deadLetter: queue:ActiveMQ.DLQ";
    assert_eq!(
        list(&exit, "destinations"),
        [
            &format!("{{match: queue:café, {plain}}}"),
            &format!("{{match: queue:café.>, {plain}}}"),
            "{match: queue:>, maxBytes: 64Mi, whenFull: Refuse, deadLetter: queue:DLQ.{name}, whenExpired: Drop}",
            "{match: topic:>, deadLetter: queue:ActiveMQ.DLQ}",
        ]
    );
    assert_notes(
        &exit,
        &[
            "hub.xml:6: broker \"Main_Hub\" is named \"main-hub\"",
            "hub.xml:6: useJmx of broker is not carried over",
            "hub.xml:8: memoryLimit becomes maxBytes",
            "hub.xml:11: memoryLimit is not carried over",
            "hub.xml:12: queuePrefetch of policyEntry is not carried over",
            "hub.xml:15: password of networkConnector is not carried over",
            "hub.xml:18: simpleAuthenticationPlugin is not carried over",
            "shop.xml:2: the options in uri are not carried over",
        ],
    );

    let exit = import(&files[..1], &["-D", "limit=1536k", "--name", "shops"]).await;
    assert!(exit.stdout.contains("\"1536Ki\"") && exit.stdout.contains("\"shops\""), "{exit:?}");
    assert_notes(
        &exit,
        &[
            "hub.xml:4: its properties are not read: put site.properties beside",
            "hub.xml:6: brokerName is not carried over: ${name} has no value",
            "hub.xml:15: no file is known to be that of shop.example:61616",
        ],
    );
}

#[tokio::test]
async fn a_file_gives_the_same_however_it_was_saved() {
    let expected = import(&[("hub.xml", HUB)], &[]).await;
    let utf_16 = |text: String, bytes: fn(u16) -> [u8; 2]| {
        Vec::from_iter(text.replace("UTF-8", "UTF-16").encode_utf16().flat_map(bytes))
    };
    for saved in [
        format!("\u{feff}{}", HUB.replace('\n', "\r\n")).into_bytes(),
        HUB.replace("UTF-8", "ISO-8859-1").chars().map(|it| it as u8).collect(),
        HUB.replace("UTF-8", "UTF-16").into_bytes(),
        HUB.replace("?>", r#"?><!DOCTYPE beans SYSTEM "none.dtd">"#).into_bytes(),
        utf_16(format!("\u{feff}{HUB}"), u16::to_le_bytes),
        utf_16(HUB.into(), u16::to_be_bytes),
    ] {
        let exit = import(&[("hub.xml", saved)], &[]).await;
        assert_eq!((&exit.stdout, &exit.stderr), (&expected.stdout, &expected.stderr));
    }
    assert!(expected.stdout.contains("café"));
}

#[tokio::test]
async fn peers_are_found_by_every_kind_of_uri() {
    let announced = r#"uri="tcp://0.0.0.0:61620" discoveryUri="multicast://default""#;
    let files = [
        ("a.xml", broker("master", USUAL, &[])),
        ("b.xml", broker("slave", r#"uri="tcp://10.0.0.2:61616""#, &[])),
        (
            "c.xml",
            broker("no", announced, &["masterslave:(tcp://master:61616,tcp://10.0.0.2:61616)"]),
        ),
        ("d.xml", broker("localhost", r#"uri="tcp://0.0.0.0:61621""#, &["multicast://default"])),
        (
            "e.xml",
            broker(
                "localhost",
                USUAL,
                &["static:failover:(tcp://localhost:61621,tcp://10.9.9.9:61620)"],
            ),
        ),
        ("f.xml", broker("alone", USUAL, &["multicast://other"])),
    ];
    let exit = import(&files, &[]).await;
    assert_eq!(
        list(&exit, "brokers")[..3],
        ["{name: master, replicas: 3}", "{name: no}", "{name: d}"]
    );
    let links = [("d", "no"), ("no", "master"), ("e", "d"), ("e", "no"), ("alone", "master")];
    assert_eq!(list(&exit, "links"), links.map(|(from, to)| format!("{{from: {from}, to: {to}}}")));
    assert_notes(
        &exit,
        &[
            "b.xml:1: broker \"slave\" is taken for a slave of the one at a.xml:1",
            "e.xml:2: 10.9.9.9:61620 is taken for the broker at c.xml:1",
            "f.xml:1: no connector joins \"alone\"",
            "f.xml:2: networkConnector is not carried over",
        ],
    );
    let exit = import(&files, &["--peer", "10.9.9.9=f.xml"]).await;
    assert_eq!(list(&exit, "links")[3..], ["{from: e, to: alone}"]);
    import(&files, &["--peer", "10.9.9.9=x"]).await.assert_failed(2, "--peer 10.9.9.9=x");

    // Two spokes that dial one address are not each other's hub.
    let spoke = |name| broker(name, USUAL, &["static:(tcp://10.0.0.1:61616)"]);
    let exit = import(&[("a.xml", spoke("a")), ("c.xml", spoke("c"))], &[]).await;
    assert_eq!(list(&exit, "links"), ["{from: a, to: 10-0-0-1}", "{from: c, to: 10-0-0-1}"]);
}

#[tokio::test]
async fn redelivery_is_carried_and_a_bad_or_conflicting_value_is_named() {
    let first = r#"<broker brokerName="a"><plugins><redeliveryPlugin><redeliveryPolicyMap><redeliveryPolicyMap>
      <redeliveryPolicyEntries><redeliveryPolicy queue="a" maximumRedeliveries="-1" redeliveryDelay="500"/></redeliveryPolicyEntries>
      <defaultEntry><redeliveryPolicy useExponentialBackOff="true" maximumRedeliveryDelay="60000"/></defaultEntry>
      </redeliveryPolicyMap></redeliveryPolicyMap></redeliveryPlugin></plugins>
      <destinationPolicy><policyMap><policyEntries><policyEntry topic="t" memoryLimit="1mb"><pendingDurableSubscriberPolicy><vmDurableCursor/></pendingDurableSubscriberPolicy></policyEntry></policyEntries></policyMap></destinationPolicy></broker>"#;
    let second = r#"<broker brokerName="b"><destinationPolicy><policyMap><policyEntries>
      <policyEntry topic="t" memoryLimit="2mb"><pendingDurableSubscriberPolicy><vmDurableCursor/></pendingDurableSubscriberPolicy></policyEntry>
      <policyEntry topic="u" memoryLimit="1,5 mb"/>
      <policyEntry queue="u"><deadLetterStrategy><individualDeadLetterStrategy queuePrefix=""/></deadLetterStrategy></policyEntry>
      <policyEntry queue="spills" producerFlowControl="true" memoryLimit="3mb"/>
      </policyEntries></policyMap></destinationPolicy></broker>"#;
    let exit = import(&[("a.xml", first), ("b.xml", second)], &[]).await;
    assert_eq!(
        list(&exit, "destinations")[..3],
        [
            "{match: queue:a, maxDeliveries: 0, redelivery: {delay: 500ms, multiplier: 1.0, maxDelay: 500ms}}",
            "{match: queue:>, maxDeliveries: 7, redelivery: {delay: 1s, multiplier: 5.0, maxDelay: 1m}, deadLetter: queue:ActiveMQ.DLQ}",
            "{match: topic:t, maxBytes: 1Mi}",
        ]
    );
    assert_notes(
        &exit,
        &[
            "b.xml:2: this maxBytes of topic:t is not carried over: a.xml:5",
            "b.xml:3: memoryLimit is not carried over: it is not a size",
            "b.xml:4: this is not carried over: deadLetter",
            "b.xml:5: memoryLimit is not carried over: a backlog goes to disk",
        ],
    );
    assert!(!list(&exit, "destinations").concat().contains("3Mi"));
}

#[tokio::test]
async fn a_bad_file_is_refused_without_being_quoted() {
    let entity = |value| format!(r#"<!DOCTYPE broker [<!ENTITY e {value}>]><broker>&e;</broker>"#);
    for (text, saying) in [
        (entity(r#"SYSTEM "secret.txt""#), "a.xml:1: it declares entities"),
        (entity(r#""&e;&e;""#), "a.xml:1: it declares entities"),
        ("<broker>\n<a password=\"x&s3cret;\"/></broker>".into(), "a.xml:2: bad XML: an \"&\""),
        ("<broker>\n<a>\n".into(), "a.xml:2: bad XML: it is cut short"),
        ("<a>".repeat(500_000), "too many elements"),
        (" ".repeat(5 << 20), "larger than 4 MiB"),
        ("<configuration><core/></configuration>".into(), "no <broker>"),
    ] {
        let exit = import(&[("a.xml", &*text), ("secret.txt", "s3cret")], &[]).await;
        exit.assert_failed(2, saying);
        assert_eq!(exit.stdout, "");
    }
}

#[tokio::test]
async fn subscription_recovery_policies_become_retention() {
    let entry = |topic, policy| {
        format!(
            r#"<policyEntry topic="{topic}"><subscriptionRecoveryPolicy><{policy}/></subscriptionRecoveryPolicy></policyEntry>"#
        )
    };
    let entries = [
        entry("p.*", "lastImageSubscriptionRecoveryPolicy"),
        entry("p.raw", "noSubscriptionRecoveryPolicy"),
        entry("t", r#"timedSubscriptionRecoveryPolicy recoverDuration="90000""#),
        entry("s", r#"fixedSizedSubscriptionRecoveryPolicy maximumSize="1024""#),
        entry("c", r#"fixedCountSubscriptionRecoveryPolicy maximumSize="10""#),
    ];
    let file = format!(
        r#"<broker brokerName="a"><destinationPolicy><policyMap><policyEntries>{}</policyEntries></policyMap></destinationPolicy></broker>"#,
        entries.concat()
    );
    let exit = import(&[("a.xml", file)], &[]).await;
    let rules = list(&exit, "destinations");
    for (topic, field) in [
        ("p.*", "keepLast: true"),
        ("p.raw", "keepLast: false"),
        ("t", "maxAge: 1m 30s"),
        ("s", "maxBytes: 1024"),
    ] {
        let is_it =
            |rule: &String| rule.contains(&format!("topic:{topic},")) && rule.contains(field);
        assert!(rules.iter().any(is_it), "{topic}: {rules:?}");
    }
    assert_notes(&exit, &["a.xml:1: a count of messages is not carried over"]);
}
