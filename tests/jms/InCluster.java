import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import javax.jms.Connection;
import javax.jms.InvalidClientIDException;
import javax.jms.JMSException;
import javax.jms.JMSSecurityException;
import javax.jms.MessageConsumer;
import javax.jms.Session;
import javax.jms.Topic;
import javax.net.ssl.TrustManagerFactory;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSslConnectionFactory;

/**
 * What takes more than publishing and consuming, in a network with access rules and TLS:
 * {@code InCluster STEP BROKER CA_FILE PASSWORD_FILE [ARGUMENT]}. Each step is a method below.
 */
public final class InCluster {
    private static final String WRONG = "the name or the password is wrong";

    private InCluster() {}

    public static void main(String[] args) throws Exception {
        // ActiveMQ's threads would keep the process alive.
        Thread.currentThread().setUncaughtExceptionHandler((thread, cause) -> {
            cause.printStackTrace();
            System.exit(1);
        });
        ActiveMQConnectionFactory direct = overTls(args[1], Path.of(args[2]));
        String password = Files.readString(Path.of(args[3]));
        switch (args[0]) {
            case "token" -> token(direct, args[1], password, args[4]);
            case "user" -> user(direct, password.strip(), args[4]);
            case "stay" -> stay(direct, password.strip());
            default -> throw new IllegalArgumentException(args[0]);
        }
        System.exit(0);
    }

    private static ActiveMQConnectionFactory overTls(String broker, Path caFile) throws Exception {
        KeyStore trusted = KeyStore.getInstance(KeyStore.getDefaultType());
        trusted.load(null, null);
        try (InputStream ca = Files.newInputStream(caFile)) {
            trusted.setCertificateEntry("ca", CertificateFactory.getInstance("X.509").generateCertificate(ca));
        }
        TrustManagerFactory trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
        trust.init(trusted);
        // The broker is reached through a forwarded port, under another name than its own.
        ActiveMQSslConnectionFactory factory = new ActiveMQSslConnectionFactory("ssl://" + broker + "?socket.verifyHostName=false");
        factory.setKeyAndTrustManagers(null, trust.getTrustManagers(), null);
        return factory;
    }

    /** Through a sidecar with any password, and directly with a token. */
    private static void token(ActiveMQConnectionFactory direct, String broker, String token, String sidecar) throws Exception {
        assertEquals(3, Orders.run("tcp://" + sidecar).size());
        useAll(new ActiveMQConnectionFactory("any", "thing", "tcp://" + sidecar));
        Fixture.refused(JMSSecurityException.class, "no token", () -> direct.createConnection().start());
        Fixture.refused(JMSSecurityException.class, "needs TLS", () -> new ActiveMQConnectionFactory("tcp://" + broker).createConnection().start());
        direct.setPassword(token);
        useAll(direct);
    }

    /** As the user billing, whose rule has only what {@link #useAll} needs. */
    private static void user(ActiveMQConnectionFactory direct, String password, String wrong) throws JMSException {
        Fixture.refused(JMSSecurityException.class, WRONG, () -> direct.createConnection("billing", wrong).start());
        Fixture.refused(JMSSecurityException.class, WRONG, () -> direct.createConnection("nobody", password).start());
        direct.setUserName("billing");
        direct.setPassword(password);
        Session session = direct.createConnection().createSession(false, Session.AUTO_ACKNOWLEDGE);
        Fixture.refused(JMSSecurityException.class, "lets user:billing publish", () -> Fixture.send(session, session.createQueue("payroll"), "raise"));
        useAll(direct);
    }

    /** Prints "ready" once it is connected, and ends when it is sent away for a new password. */
    private static void stay(ActiveMQConnectionFactory direct, String password) throws Exception {
        BlockingQueue<JMSException> heard = new LinkedBlockingQueue<>();
        Connection connection = direct.createConnection("billing", password);
        connection.setExceptionListener(heard::add);
        connection.start();
        System.out.println("ready");
        // The end of the socket is reported too, by another thread.
        while (!String.valueOf(heard.take().getMessage()).contains("the password of user:billing has been changed")) {
            System.out.println("heard something else");
        }
    }

    private static void useAll(ActiveMQConnectionFactory factory) throws JMSException {
        factory.setClientID("billing");
        Connection connection = factory.createConnection();
        connection.start();
        Fixture.refused(InvalidClientIDException.class, "is in use", () -> factory.createConnection().start());
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Topic topic = session.createTopic("invoices");
        session.createDurableSubscriber(topic, "all").close();
        Fixture.send(session, topic, "kept");
        MessageConsumer subscriber = session.createDurableSubscriber(topic, "all");
        Fixture.expect(subscriber, "kept");
        subscriber.close();
        session.unsubscribe("all");
        Fixture.send(session, session.createQueue("browsed"), "seen");
        assertTrue(session.createBrowser(session.createQueue("browsed")).getEnumeration().hasMoreElements());
        connection.close();
    }
}
