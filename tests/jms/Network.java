import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.junit.rules.ExternalResource;

/** {@code spanmq dev} with the hub b, which is the default home, and the spokes a, c and d. */
final class Network extends ExternalResource {
    static final long PATIENCE_MS = 30_000;
    private static final String SPANMQ = System.getenv("SPANMQ");
    private static final String MANIFEST = """
        apiVersion: spanmq.io/v1alpha1
        kind: BrokerNetwork
        metadata: {name: jms}
        spec:
          brokers: [{name: a}, {name: b, replicas: %d}, {name: c}, {name: d}]
          links: [{from: a, to: b}, {from: c, to: b}, {from: d, to: b}]
          defaultHome: b
          destinations:
            - {match: "queue:forgetful.>", dedupWindow: 1ms}
            - {match: "queue:far.>", home: d}
            - {match: "queue:split.>", partitions: 6, homes: [b, c, d]}
            - {match: "topic:far.>", home: d}
            - {match: "queue:small.>", maxBytes: 4Ki, whenFull: Refuse}
            - {match: "queue:blocking.>", maxBytes: 4Ki}
            - {match: "queue:hasty.>", ackTimeout: 1s}
            - {match: "topic:last.>", keepLast: true}
            - {match: "topic:history.>", retain: {maxAge: 1h}}
        """;

    private final int replicas;
    private final Map<String, Process> processes = new HashMap<>();
    private final Map<String, String> sidecars = new HashMap<>();
    private Path folder;

    Network(int replicasOfTheHub) {
        replicas = replicasOfTheHub;
    }

    @Override
    protected void before() throws Exception {
        folder = Files.createTempDirectory("spanmq-jms");
        Path manifest = Files.writeString(folder.resolve("network.yaml"), MANIFEST.formatted(replicas));
        start("dev", "(?m)^(ready)$", "dev", "-f", "" + manifest, "--data", "" + folder.resolve("data"), "--port", "0");
    }

    @Override
    protected void after() {
        processes.values().forEach(Process::destroy);
        processes.values().forEach(process -> process.onExit().join());
        try (Stream<Path> files = Files.walk(folder)) {
            files.sorted(Comparator.reverseOrder()).forEach(file -> file.toFile().delete());
        } catch (IOException cause) {
            throw new IllegalStateException(cause);
        }
    }

    static void await(String what, Callable<Boolean> condition) throws Exception {
        long deadline = System.currentTimeMillis() + PATIENCE_MS;
        while (!condition.call()) {
            assertTrue("waited in vain for " + what, System.currentTimeMillis() < deadline);
            Thread.sleep(20);
        }
    }

    /** Gives the first group of the pattern, once the process has printed it. */
    private String start(String name, String pattern, String... arguments) throws Exception {
        ProcessBuilder command = new ProcessBuilder(SPANMQ).redirectErrorStream(true);
        command.command().addAll(List.of(arguments));
        processes.put(name, command.redirectOutput(folder.resolve(name + ".log").toFile()).start());
        await(name, () -> Pattern.compile(pattern).matcher(log(name)).find());
        return Pattern.compile(pattern).matcher(log(name)).results().findFirst().orElseThrow().group(1);
    }

    String log(String name) throws IOException {
        return new String(Files.readAllBytes(folder.resolve(name + ".log")), UTF_8);
    }

    /** A field of a broker in network.json, as its values between commas. */
    private String[] field(String broker, String name) throws IOException {
        String json = Files.readString(folder.resolve("data/network.json")).replaceAll("[\\s\"]", "");
        Matcher found = Pattern.compile("[{,]" + broker + ":\\{[^}]*?" + name + ":(\\[[^]]*]|\\w+)").matcher(json);
        assertTrue(json, found.find());
        return found.group(1).replaceAll("[\\[\\]]", "").split(",");
    }

    String[] addresses(String broker) throws IOException {
        return field(broker, "addresses");
    }

    /** The address of a sidecar whose upstream is this broker. */
    String sidecar(String broker) throws Exception {
        if (!sidecars.containsKey(broker)) {
            String upstream = String.join(",", addresses(broker));
            sidecars.put(broker, start(broker, "listening on (\\S+)\n", "sidecar", "-s", upstream, "--listen", "127.0.0.1:0"));
        }
        return sidecars.get(broker);
    }

    /** With SIGKILL. It is then started again. */
    void killLeader(String broker) throws Exception {
        await("a leader", () -> !field(broker, "leader")[0].equals("null"));
        String pid = field(broker, "pids")[Integer.parseInt(field(broker, "leader")[0])];
        ProcessHandle leader = ProcessHandle.of(Long.parseLong(pid)).orElseThrow();
        leader.destroyForcibly();
        await("its restart", () -> !leader.isAlive() && !List.of(field(broker, "pids")).contains(pid));
    }

    /** Stops a lone broker or its sidecar with SIGSTOP, for as long as the action takes. */
    void whileFrozen(String broker, boolean isSidecar, Callable<?> action) throws Exception {
        String pid = isSidecar ? "" + processes.get(broker).pid() : field(broker, "pids")[0];
        assertEquals(0, new ProcessBuilder("sh", "-c", "kill -STOP " + pid).start().waitFor());
        try {
            action.call();
        } finally {
            new ProcessBuilder("sh", "-c", "kill -CONT " + pid).start().waitFor();
        }
    }

    /** Runs the command at broker a, and gives what it has printed. */
    String spanmq(String... arguments) throws Exception {
        ProcessBuilder command = new ProcessBuilder(SPANMQ).redirectErrorStream(true);
        command.command().addAll(List.of(arguments));
        command.command().addAll(List.of("-s", addresses("a")[0]));
        Process process = command.start();
        process.getOutputStream().close();
        String printed = new String(process.getInputStream().readAllBytes(), UTF_8);
        assertEquals(printed, 0, process.waitFor());
        return printed;
    }

    /** How many messages a queue or the subscriptions of a topic have, held or not. */
    long stored(String destination) throws Exception {
        return Pattern.compile("\"(?:depth|inflight)\": *(\\d+)").matcher(spanmq("queue", "ls", destination, "-o", "json"))
                .results().mapToLong(found -> Long.parseLong(found.group(1))).sum();
    }
}
