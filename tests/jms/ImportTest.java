import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import javax.jms.BytesMessage;
import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.MapMessage;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.ObjectMessage;
import javax.jms.Session;
import javax.jms.StreamMessage;
import javax.jms.TextMessage;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSession;
import org.apache.activemq.broker.BrokerPlugin;
import org.apache.activemq.broker.BrokerPluginSupport;
import org.apache.activemq.broker.BrokerService;
import org.apache.activemq.broker.ConsumerBrokerExchange;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.command.ActiveMQQueue;
import org.apache.activemq.command.ActiveMQTopic;
import org.apache.activemq.command.MessageAck;
import org.apache.activemq.security.AuthenticationUser;
import org.apache.activemq.security.SimpleAuthenticationPlugin;
import org.junit.After;
import org.junit.ClassRule;
import org.junit.Rule;
import org.junit.Test;
import org.junit.rules.TemporaryFolder;
import org.junit.rules.Timeout;

/** {@code spanmq import messages}, from a real ActiveMQ broker with its store on disk. */
public final class ImportTest {
    @ClassRule public static final Network NETWORK = new Network(1);
    private static final String PASSWORD = "s3cret";
    private static final String JOURNAL = "queue:~import";

    @Rule public final TemporaryFolder folder = new TemporaryFolder();
    @Rule public final Timeout timeout = Timeout.seconds(180);

    private final List<Connection> connections = new ArrayList<>();
    private final List<Process> imports = new ArrayList<>();
    private BrokerService activemq;
    private String url = "tcp://127.0.0.1:0";

    private record Run(Process process, Path log) {
        String printed() throws Exception {
            return Files.readString(log);
        }

        void ends(int code, String... saying) throws Exception {
            int actual = process.waitFor();
            assertEquals(printed(), code, actual);
            for (String text : saying) {
                assertTrue(text + " is not in " + printed(), printed().contains(text));
            }
            assertFalse(printed(), printed().contains(PASSWORD));
        }
    }

    private void startActiveMq(boolean hasAdvisories, BrokerPlugin... plugins) throws Exception {
        activemq = new BrokerService();
        activemq.setDataDirectoryFile(folder.getRoot());
        activemq.setUseJmx(false);
        activemq.setUseShutdownHook(false);
        activemq.setAdvisorySupport(hasAdvisories);
        activemq.setPlugins(plugins);
        var connector = activemq.addConnector(url);
        activemq.start();
        url = "tcp://127.0.0.1:" + connector.getConnectUri().getPort();
    }

    @After
    public void stopAll() throws Exception {
        imports.forEach(Process::destroyForcibly);
        closeConnections();
        activemq.stop();
    }

    private void closeConnections() throws Exception {
        for (Connection connection : connections) {
            connection.close();
        }
        connections.clear();
    }

    private Session session(String at, int mode) throws Exception {
        Connection connection = new ActiveMQConnectionFactory("mover", PASSWORD, at).createConnection();
        connections.add(connection);
        connection.start();
        return connection.createSession(mode == Session.SESSION_TRANSACTED, mode);
    }

    private MessageConsumer consumerHere(String queue) throws Exception {
        return session("tcp://" + NETWORK.addresses("c")[0], Session.AUTO_ACKNOWLEDGE).createConsumer(new ActiveMQQueue(queue));
    }

    private void fill(String queue, String words) throws Exception {
        Session session = session(url, Session.SESSION_TRANSACTED);
        Fixture.send(session, new ActiveMQQueue(queue), words);
        session.commit();
    }

    private long atActiveMq(String queue) throws Exception {
        return activemq.getDestination(new ActiveMQQueue(queue)).getDestinationStatistics().getMessages().getCount();
    }

    private Run start(String from, String... flags) throws Exception {
        Path log = folder.newFile().toPath();
        ProcessBuilder command = new ProcessBuilder(System.getenv("SPANMQ"), "import", "messages", from, "-s", NETWORK.addresses("a")[0]);
        command.command().addAll(List.of(flags));
        command.environment().putAll(Map.of("ACTIVEMQ_USER", "mover", "ACTIVEMQ_PASSWORD", PASSWORD));
        Process process = command.redirectErrorStream(true).redirectOutput(log.toFile()).start();
        imports.add(process);
        return new Run(process, log);
    }

    /** All that a program can see of a message. */
    private static String describe(Message message) throws Exception {
        Map<String, String> properties = new TreeMap<>();
        ((ActiveMQMessage) message).getProperties().keySet().forEach(name -> properties.put(name, ""));
        for (String name : properties.keySet()) {
            Object value = message.getObjectProperty(name);
            properties.put(name, value.getClass().getSimpleName() + " " + value);
        }
        Object body = null;
        if (message instanceof TextMessage text) {
            body = text.getText();
        } else if (message instanceof BytesMessage bytes) {
            bytes.reset();
            body = bytes.readLong() + " of " + bytes.getBodyLength();
        } else if (message instanceof MapMessage map) {
            body = map.getShort("short");
        } else if (message instanceof StreamMessage stream) {
            stream.reset();
            body = stream.readFloat();
        } else if (message instanceof ObjectMessage object) {
            body = object.getObject();
        }
        return Arrays.asList(message.getClass(), body, properties, message.getJMSMessageID(), message.getJMSTimestamp(),
                message.getJMSDestination(), message.getJMSDeliveryMode(), message.getJMSPriority(), message.getJMSExpiration(),
                message.getJMSCorrelationID(), message.getJMSReplyTo(), message.getJMSType(), message.getJMSRedelivered(),
                message.getStringProperty("JMSXGroupID"), message.getIntProperty("JMSXGroupSeq")).toString();
    }

    @Test
    public void deadLettersCanBeMovedBackToWhereEachCameFrom() throws Exception {
        startActiveMq(true);
        for (String queue : List.of("failing.one", "failing.two")) {
            fill(queue, queue);
            Session session = session(url + "?jms.redeliveryPolicy.maximumRedeliveries=0", Session.SESSION_TRANSACTED);
            Fixture.next(session.createConsumer(new ActiveMQQueue(queue)));
            session.rollback();
        }
        Network.await("the dead letters", () -> atActiveMq("ActiveMQ.DLQ") == 2);
        closeConnections();
        start(url).ends(0, "moved 2 messages");
        NETWORK.spanmq("queue", "move", "queue:ActiveMQ.DLQ", "--selector", "originalDestination = 'queue:failing.two'",
                "--to", "queue:failing.two");
        Fixture.expect(consumerHere("failing.two"), "failing.two");
        assertEquals(1, NETWORK.stored("queue:ActiveMQ.DLQ"));
    }

    @Test
    public void messagesArriveAsTheyWereSent() throws Exception {
        startActiveMq(true, new SimpleAuthenticationPlugin(List.of(new AuthenticationUser("mover", PASSWORD, "all"))));
        Map<String, List<String>> sent = new TreeMap<>();
        for (String queue : List.of("plain orders", "far.compressed")) {
            Session session = session(url + "?jms.alwaysSyncSend=true&jms.useCompression=" + queue.endsWith("compressed"), Session.AUTO_ACKNOWLEDGE);
            BytesMessage bytes = session.createBytesMessage();
            bytes.writeLong(-7);
            MapMessage map = session.createMapMessage();
            map.setShort("short", (short) 7);
            StreamMessage stream = session.createStreamMessage();
            stream.writeFloat(0.5f);
            MessageProducer producer = session.createProducer(new ActiveMQQueue(queue));
            List<String> described = sent.computeIfAbsent(queue, name -> new ArrayList<>());
            for (Message message : List.of(session.createTextMessage("é \0 \uD83D\uDE00"), session.createTextMessage(), bytes, map,
                    stream, session.createObjectMessage("object"), session.createMessage())) {
                for (Object value : List.<Object>of(true, (byte) 1, (short) 2, 3, 4L, 5.5f, 6.5, "é")) {
                    message.setObjectProperty("a" + value.getClass().getSimpleName(), value);
                }
                message.setStringProperty("JMSXGroupID", "group");
                message.setIntProperty("JMSXGroupSeq", described.size() + 1);
                message.setJMSCorrelationID("question " + described.size());
                message.setJMSReplyTo(new ActiveMQTopic("answers"));
                message.setJMSType("order");
                int mode = queue.startsWith("plain") ? DeliveryMode.NON_PERSISTENT : DeliveryMode.PERSISTENT;
                producer.send(message, mode, 7, message == bytes ? 3_600_000 : 0);
                described.add(describe(message));
            }
        }

        Path wrong = Files.writeString(folder.newFile().toPath(), "activemq.username=mover\nactivemq.password=" + PASSWORD + "!\n");
        start(url, "--credentials", "" + wrong).ends(1, "password is invalid");
        start(url).ends(0, "moved 14 messages from 2 queues", "durable subscriptions");
        for (String queue : sent.keySet()) {
            assertEquals(0, atActiveMq(queue));
            MessageConsumer consumer = consumerHere(queue);
            for (String expected : sent.get(queue)) {
                assertEquals(expected, describe(Fixture.next(consumer)));
            }
        }
        assertEquals(0, NETWORK.stored(JOURNAL));
    }

    /** The queue's idempotency keys last a millisecond, as if the second run came days later. */
    @Test
    public void aKillBetweenTheCommitAndTheAcknowledgementDoublesNothing() throws Exception {
        AtomicInteger acks = new AtomicInteger();
        CountDownLatch killed = new CountDownLatch(1);
        startActiveMq(true, new BrokerPluginSupport() {
            private Object doomed;

            @Override
            public void acknowledge(ConsumerBrokerExchange exchange, MessageAck ack) throws Exception {
                if (ack.getDestination().isQueue() && acks.incrementAndGet() == 700) {
                    doomed = ack.getConsumerId();
                    killed.await();
                }
                if (!ack.getConsumerId().equals(doomed)) {
                    super.acknowledge(exchange, ack);
                }
            }
        });
        String numbers = Fixture.numbers(2_500);
        fill("forgetful.a", numbers);
        Run first = start(url);
        Network.await("the acknowledgement", () -> acks.get() == 700);
        first.process().destroyForcibly().waitFor();
        killed.countDown();
        assertTrue(NETWORK.stored("queue:forgetful.a") >= 700);

        start(url).ends(0, "had been moved already");
        assertEquals(List.of(0L, 2_500L, 0L), List.of(atActiveMq("forgetful.a"), NETWORK.stored("queue:forgetful.a"), NETWORK.stored(JOURNAL)));
        Fixture.expect(consumerHere("forgetful.a"), numbers);
    }

    @Test
    public void whatCannotMoveIsNamedAndStaysUnharmed() throws Exception {
        startActiveMq(true);
        ActiveMQSession session = (ActiveMQSession) session(url, Session.AUTO_ACKNOWLEDGE);
        MessageProducer producer = session.createProducer(new ActiveMQQueue("mixed"));
        List<String> notes = new ArrayList<>();
        for (Message refused : List.of(session.createTextMessage("x".repeat(4 << 20)), session.createTextMessage("x".repeat(8 << 20)),
                session.createBlobMessage(URI.create("file:///none").toURL()))) {
            producer.send(refused);
            producer.send(session.createTextMessage("" + notes.size()));
            notes.add("mixed: " + refused.getJMSMessageID() + " stays at ActiveMQ");
        }
        fill("small.never", "before " + "x".repeat(5_000) + " after");
        fill("small.full", ("x".repeat(2_500) + " ").repeat(2) + "tiny");
        fill("Consumer.A.VirtualTopic.Orders", "virtual");
        session(url + "?jms.prefetchPolicy.all=0", Session.AUTO_ACKNOWLEDGE).createConsumer(new ActiveMQQueue("owned?consumer.exclusive=true"));
        fill("owned", "a b");
        notes.addAll(List.of("moved 6 messages", "maxBodyBytes", "blob messages", "can never fit", "queue:small.full has no room",
                "Consumer.A.VirtualTopic.Orders: messages stay", "owned: messages stay at ActiveMQ: another consumer"));

        start(url).ends(1, notes.toArray(String[]::new));
        Fixture.expect(consumerHere("mixed"), "0 1 2");
        Fixture.expect(consumerHere("small.never"), "before after");
        for (var left : Map.of("mixed", 3, "small.never", 1, "small.full", 2, "Consumer.A.VirtualTopic.Orders", 1, "owned", 2).entrySet()) {
            assertEquals(left.getKey(), (long) left.getValue(), atActiveMq(left.getKey()));
        }
        assertFalse(Fixture.next(session.createConsumer(new ActiveMQQueue("mixed"))).getJMSRedelivered());
    }

    @Test
    public void followingTakesNewQueuesWaitsForRoomAndOutlastsARestart() throws Exception {
        startActiveMq(true);
        Run run = start(url, "--follow");
        Network.await("its start", () -> run.printed().contains("following"));
        String large = " a" + "x".repeat(2_500) + " b" + "x".repeat(2_500);
        fill("blocking.late", "first" + large + " last");
        Network.await("a full queue", () -> run.printed().contains("has no room"));
        MessageConsumer consumer = consumerHere("blocking.late");
        Fixture.expect(consumer, "first" + large + " last");

        connections.remove(0).close();
        activemq.stop();
        activemq.waitUntilStopped();
        startActiveMq(true);
        fill("blocking.late", "again");
        Fixture.expect(consumer, "again");
        run.process().destroy();
        run.ends(0, "trying again", "moved 5 messages");
        assertEquals(0, atActiveMq("blocking.late"));
    }

    @Test
    public void withoutAdvisoriesTheQueuesMustBeNamed() throws Exception {
        startActiveMq(false);
        fill("named", "a b");
        fill("other", "c");
        start(url).ends(1, "--queue", "advisorySupport");
        start(url, "--queue", "named", "-o", "json").ends(0, "{\"moved\":2,\"skipped\":0,\"queues\":[{\"name\":\"named\"");
        assertEquals(1, atActiveMq("other"));
        start(url, "--queue", "naemd").ends(0, "naemd: it had no messages");
        start(url, "--queue", "a.>").ends(2, "--queue a.>");
        start(url.replace("//", "//mover:" + PASSWORD + "@")).ends(2, "--credentials");
        // It would take each message for a repeat of itself, and acknowledge it.
        start("tcp://" + NETWORK.addresses("a")[0], "--queue", "named").ends(1, "it is spanmq");
        Fixture.expect(consumerHere("named"), "a b");
    }
}
